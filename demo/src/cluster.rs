//! The demo's Kafka cluster: a mock, or a real cluster that the demo cleans up afterwards.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;

pub(crate) const PARTITIONS: i32 = 4;
pub(crate) const TASKS: i32 = 2;

const TIMEOUT: Duration = Duration::from_secs(8);

enum Kind {
    Mock { _running: MockCluster<'static, DefaultProducerContext> },
    Real(AdminClient<DefaultClientContext>),
}

pub(crate) struct Cluster {
    pub brokers: String,
    /// The workers' cluster name, which is different in each run.
    pub name: String,
    kind: Kind,
}

impl Cluster {
    pub(crate) fn open(brokers: Option<&str>) -> Result<Self> {
        let name = format!("demo-{:08x}", fastrand::u32(..));
        if let Some(brokers) = brokers {
            let admin: AdminClient<_> =
                ClientConfig::new().set("bootstrap.servers", brokers).create()?;
            admin
                .inner()
                .fetch_metadata(None, TIMEOUT)
                .map_err(|error| anyhow!("cannot reach Kafka at {brokers}: {error}"))?;
            return Ok(Self { brokers: brokers.to_owned(), name, kind: Kind::Real(admin) });
        }
        // The mock does not support admin requests, so its topics are created in advance.
        let mock = MockCluster::new(1)?;
        for (topic, partitions) in topics(&name).iter().zip([PARTITIONS, 1, TASKS, 1, 1]) {
            mock.create_topic(topic, partitions, 1)?;
        }
        Ok(Self { brokers: mock.bootstrap_servers(), name, kind: Kind::Mock { _running: mock } })
    }

    pub(crate) fn is_real(&self) -> bool {
        matches!(self.kind, Kind::Real(_))
    }

    pub(crate) fn topic(&self) -> String {
        let [topic, ..] = topics(&self.name);
        topic
    }

    pub(crate) fn checkpoint_topic(&self) -> String {
        let [_, checkpoints, ..] = topics(&self.name);
        checkpoints
    }
}

fn topics(name: &str) -> [String; 5] {
    ["output", "orders.checkpoints", "orders.tasks", "pipelines", "status"]
        .map(|topic| format!("{name}.{topic}"))
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Real(_) => write!(f, "a real cluster at {}. The demo's topics are deleted at the end.", self.brokers),
            Kind::Mock { .. } => f.write_str(
                "a mock broker, which cannot abort a transaction and so cannot show a crash.\n         \
                 For that, pass --brokers with a real one.",
            ),
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let Kind::Real(admin) = &self.kind else { return };
        let topics = topics(&self.name);
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
        let delete = admin.delete_topics(&topics.each_ref().map(String::as_str), &options);
        let deleted = tokio::runtime::Builder::new_current_thread()
            .build()
            .map(|runtime| runtime.block_on(delete));
        if !matches!(deleted, Ok(Ok(results)) if results.iter().all(Result::is_ok)) {
            eprintln!("could not delete the topics {}", topics.join(", "));
        }
    }
}
