//! The demo's Kafka cluster: a mock, or a real cluster that the demo cleans up afterwards.

use anyhow::Result;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use serde_json::{Value, json};
use shardgate_kafka::{Brokers, Connection, Properties};
use shardgate_worker::DemoKafka;
use tokio::runtime::Handle;

pub(crate) const PARTITIONS: i32 = 4;
pub(crate) const TASKS: i32 = 2;

/// Dropping it deletes the demo's topics.
pub(crate) struct Cluster {
    pub connection: Connection,
    /// The keys of a worker file that reaches it.
    pub worker_keys: Value,
    /// The workers' cluster name, which is different in each run.
    pub name: String,
    pub runtime: Handle,
    mock: Option<MockCluster<'static, DefaultProducerContext>>,
}

/// A new cluster name. It begins with the worker file's own, which prefixed ACLs may then cover.
pub(crate) fn new_name(kafka: Option<&DemoKafka>) -> String {
    let own = kafka.and_then(|kafka| kafka.worker_keys["cluster"].as_str());
    let prefix = own.map(|own| format!("{own:.60}-")).unwrap_or_default();
    format!("{prefix}demo-{:08x}", fastrand::u32(..))
}

pub(crate) fn topics(name: &str) -> [String; 5] {
    ["output", "orders.checkpoints", "orders.tasks", "pipelines", "status"]
        .map(|topic| format!("{name}.{topic}"))
}

impl Cluster {
    /// Without `kafka`, it starts a mock.
    pub(crate) fn open(kafka: Option<&DemoKafka>, name: &str, runtime: &Handle) -> Result<Self> {
        let (name, runtime) = (name.to_owned(), runtime.clone());
        if let Some(DemoKafka { connection, worker_keys }) = kafka {
            runtime.block_on(connection.topic_names())?;
            let (connection, worker_keys) = (connection.clone(), worker_keys.clone());
            return Ok(Self { connection, worker_keys, name, runtime, mock: None });
        }
        // The mock does not support admin requests, so its topics are created in advance.
        let mock = MockCluster::new(1)?;
        for (topic, partitions) in topics(&name).iter().zip([PARTITIONS, 1, TASKS, 1, 1]) {
            mock.create_topic(topic, partitions, 1)?;
        }
        let brokers = mock.bootstrap_servers();
        let worker_keys = json!({ "kafka": { "brokers": brokers } });
        let connection =
            Connection::new(Brokers::Text(brokers), None, None, Properties::default())?;
        Ok(Self { connection, worker_keys, name, runtime, mock: Some(mock) })
    }

    pub(crate) fn is_real(&self) -> bool {
        self.mock.is_none()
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

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.is_real() {
            let topics = topics(&self.name);
            let names = topics.each_ref().map(String::as_str);
            let deleted = self.runtime.block_on(self.connection.delete_topics(&names));
            crate::report_deletion(
                &format!("the topics {}.*", self.name),
                deleted.map_err(Into::into),
            );
        }
    }
}
