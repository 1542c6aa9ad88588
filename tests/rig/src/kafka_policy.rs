//! Chooses the rules that a broker's `ManagedPolicy` enforces.

use std::fs;

use crate::Kafka;

/// The managed service whose topic rules a broker enforces. Every broker starts with the rules of
/// MSK Serverless.
#[derive(Clone, Copy)]
pub enum Service {
    MskExpress,
    ConfluentCloud,
    SelfManaged,
}

impl Kafka {
    /// Changes the rules. Use this only on the test's own broker.
    pub fn set_service(&self, service: Service) {
        let name = match service {
            Service::MskExpress => "msk-express",
            Service::ConfluentCloud => "confluent-cloud",
            Service::SelfManaged => "self-managed",
        };
        self.set_rule("service", Some(name));
    }

    /// Throttles topic creation. Use this only on the test's own broker.
    pub fn limit_topic_requests(&self, per_second: u32) {
        self.set_rule("requests-per-second", Some(&per_second.to_string()));
    }

    /// Lets this one topic have any settings, such as a size limit that no managed service allows.
    pub fn exempt_from_policy(&self, topic: &str) {
        self.set_rule(&format!("exempt-{topic}"), Some(""));
    }

    /// Makes the broker refuse to create this topic, as if the cluster's partition quota were used
    /// up.
    pub fn set_quota_used_up(&self, topic: &str, is_used_up: bool) {
        self.set_rule(&format!("no-quota-for-{topic}"), is_used_up.then_some(""));
    }

    fn set_rule(&self, name: &str, value: Option<&str>) {
        let folder = self.folder().join("policy");
        fs::create_dir_all(&folder).unwrap();
        match value {
            Some(value) => fs::write(folder.join(name), value).unwrap(),
            None => fs::remove_file(folder.join(name)).unwrap(),
        }
    }
}
