//! The real worker, with gates in front of the Kafka sink's commits, so that a test can hold or
//! spoil one at an exact step. A gate is closed while a file of its name lies in `$GATES`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use shardgate_api::config::ConfigError;
use shardgate_api::{
    CheckpointStore, Claim, Context, DeadLetter, Entry, Error, Holder, LetterPlace, Payload,
    Record, Rejected, Result, Scope, Transaction, TransactionalSink, TransactionalSinkConfig,
    Transform, TransformConfig, Verdict, async_trait,
};
use shardgate_connector_kafka::{KafkaSinkConfig, KafkaSourceConfig};
use shardgate_connector_kinesis::KinesisSourceConfig;
use shardgate_test_rig::Gate;
use shardgate_worker::{Registry, Worker};

fn main() -> ExitCode {
    let registry = Registry::default()
        .source::<KinesisSourceConfig>()
        .source::<KafkaSourceConfig>()
        .transactional_sink::<GatedConfig>();
    Worker::new(shardgate_transforms::register(registry).transform::<Panic>().transform::<Hang>())
        .main()
}

/// A transform with a bug.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Panic {}

impl TransformConfig for Panic {
    const TYPE: &'static str = "panic";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

impl Transform for Panic {
    fn apply(&self, _: &mut Record<Payload>, _: &mut dyn Scope) -> Result<Verdict> {
        panic!("on purpose")
    }
}

/// A transform that prints a line and then never returns.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Hang {}

impl TransformConfig for Hang {
    const TYPE: &'static str = "hang";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

impl Transform for Hang {
    fn apply(&self, _: &mut Record<Payload>, _: &mut dyn Scope) -> Result<Verdict> {
        println!("hanging");
        loop {
            std::thread::park();
        }
    }
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct GatedConfig(KafkaSinkConfig);

impl TransactionalSinkConfig for GatedConfig {
    const TYPE: &'static str = "kafka";
    const LOCATION: shardgate_api::Location = KafkaSinkConfig::LOCATION;

    fn build(self, context: &Context) -> Result<impl TransactionalSink, ConfigError> {
        self.0.build(context).map(GatedSink)
    }
}

struct GatedSink<S>(S);

#[async_trait]
impl<S: TransactionalSink> TransactionalSink for GatedSink<S> {
    fn default_commit_interval(&self) -> Duration {
        self.0.default_commit_interval()
    }

    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        self.0.topic_for(labels).await
    }

    fn is_restored_as_a_whole(&self) -> bool {
        self.0.is_restored_as_a_whole()
    }
}

#[async_trait]
impl<S: CheckpointStore> CheckpointStore for GatedSink<S> {
    async fn set_up(&self) -> Result<()> {
        self.0.set_up().await
    }

    fn letter_place(&self) -> Option<LetterPlace> {
        self.0.letter_place()
    }

    async fn letters(&self) -> Result<Box<dyn shardgate_api::LetterReader>> {
        self.0.letters().await
    }

    fn fencing_scope(&self) -> String {
        self.0.fencing_scope()
    }

    fn location(&self) -> String {
        self.0.location()
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let Claim { transaction: writer, log, .. } = self.0.claim(holder).await?;
        Ok(Claim::new(Box::new(GatedWriter { writer, holder, has_records: false }), log))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.0.fence(holder).await
    }
}

struct GatedWriter {
    writer: Box<dyn Transaction>,
    holder: Holder,
    has_records: bool,
}

fn file(gate: Gate) -> PathBuf {
    PathBuf::from(std::env::var_os("GATES").unwrap()).join(format!("{gate:?}"))
}

/// Whether the gate was closed. It is open afterwards.
fn take(gate: Gate) -> bool {
    std::fs::remove_file(file(gate)).is_ok()
}

async fn pass(holder: Holder, gate: Gate, applies: bool) {
    if applies && file(gate).exists() {
        // One write, so that it cannot mix with the log's lines.
        let line = format!("{{\"message\":\"{holder} is held at {gate:?}\"}}\n");
        eprint!("{line}");
        while file(gate).exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

#[async_trait]
impl Transaction for GatedWriter {
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        self.has_records = true;
        let is_stuck = records
            .iter()
            .any(|record| record.topic.as_deref().is_some_and(|topic| topic.ends_with("-stuck")));
        pass(self.holder, Gate::HoldStuckTopic, is_stuck).await;
        self.writer.write(records).await
    }

    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        self.has_records = true;
        self.writer.set_aside(letters).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.writer.flush().await
    }

    async fn commit(&mut self, mut checkpoint: Vec<Entry>) -> Result<()> {
        let has_records = std::mem::take(&mut self.has_records);
        let holds = |text: &str| {
            let mut parts =
                checkpoint.iter().flat_map(|entry| entry.value.iter().chain([&entry.key]));
            parts.any(|part| String::from_utf8_lossy(part).contains(text))
        };
        let (has_end, has_ready) = (holds("SHARD_END"), holds("\"ready\""));
        let has_inherited = holds("\"inherited\"");
        pass(self.holder, Gate::HoldRecords, has_records).await;
        pass(self.holder, Gate::HoldEnds, has_end).await;
        pass(self.holder, Gate::HoldReady, has_ready).await;
        if has_records && take(Gate::LoseRequest) {
            return Err(Error::retry("the commit's request was lost"));
        }
        if has_records && take(Gate::SpoilCheckpoint) {
            checkpoint.push(Entry::new(b"too large".to_vec(), Some(vec![0; 4 << 20])));
        }
        self.writer.commit(checkpoint).await?;
        pass(self.holder, Gate::HoldAfterInheriting, has_inherited).await;
        if has_records && take(Gate::LoseReply) {
            return Err(Error::retry("the commit's reply was lost"));
        }
        Ok(())
    }

    async fn close(self: Box<Self>) {
        self.writer.close().await;
    }
}
