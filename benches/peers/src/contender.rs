//! Starts each contender as a process of its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_kinesis_fake::STREAM;
use shardgate_test_rig::{Connect, Process, request};

use crate::workload::Job;

/// Flink's default heap for a task manager, a first size that is the same on every machine, and the
/// collector that takes the least CPU. The compilers' threads stay, so that their time can be told
/// from the rest.
const JAVA: [&str; 4] =
    ["-Xms256m", "-Xmx512m", "-XX:+UseSerialGC", "-XX:-UseDynamicNumberOfCompilerThreads"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Worker,
    Flink,
    Connect,
    BareLoop,
    Limit,
}

impl Contender {
    pub const ALL: [Self; 5] =
        [Self::Worker, Self::Flink, Self::Connect, Self::BareLoop, Self::Limit];

    pub fn name(self) -> &'static str {
        ["shardgate", "flink", "connect", "bare-loop", "limit"][self as usize]
    }

    /// It logs to the file `log` in `folder`.
    pub fn start(self, job: &Job, transforms: &Value, folder: &Path) -> Process {
        let mut command = match self {
            Self::Worker => worker(job, transforms, folder),
            Self::Flink => {
                let mut java = self.java(job, folder);
                java.arg("FlinkJob");
                java
            }
            Self::Connect => return connect(job, folder),
            Self::BareLoop | Self::Limit => {
                let mut this = Command::new(std::env::current_exe().unwrap());
                this.args([self.name(), "--job", &json!(job).to_string()]);
                this
            }
        };
        let log = File::create(folder.join("log")).unwrap();
        Process::start(command.stdout(log.try_clone().unwrap()).stderr(log))
    }

    fn java(self, job: &Job, folder: &Path) -> Command {
        let peers = std::env::var("SHARDGATE_PEERS").expect("use benches/peers/run");
        let (own, folder) = (format!("{peers}/{}", self.name()), folder.display());
        let mut java = Command::new("java");
        java.args(JAVA).args(["-cp", &format!("{own}/jars/*:{own}/classes:{folder}")]);
        java.arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn");
        java.arg(format!("-Djava.io.tmpdir={folder}"));
        for (name, value) in json!(job).as_object().unwrap() {
            java.arg(format!("-Dwork.{name}={}", value.to_string().trim_matches('"')));
        }
        java
    }
}

/// With default settings.
fn worker(job: &Job, transforms: &Value, folder: &Path) -> Command {
    let source = match &*job.mode {
        "kafka" => json!({ "type": "kafka", "brokers": job.brokers, "topics": [job.input] }),
        mode => {
            json!({ "type": "kinesis", "stream": STREAM, "endpoint": job.endpoint, "mode": mode })
        }
    };
    let pipeline = json!({
        "name": job.topic,
        "source": source,
        "transforms": transforms,
        "sink": { "type": "kafka", "brokers": job.brokers, "topic": job.topic },
        "commit": { "interval": format!("{}ms", job.commit_millis) },
    });
    fs::write(folder.join("pipeline.json"), pipeline.to_string()).unwrap();
    fs::write(folder.join("worker.json"), json!({ "cluster": job.topic }).to_string()).unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap().with_file_name("shardgate"));
    command.args(["run", "pipeline.json", "--config", "worker.json", "--listen", "127.0.0.1:0"]);
    command.current_dir(folder);
    command
}

fn connect(job: &Job, folder: &Path) -> Process {
    let settings = [
        "exactly.once.source.support=enabled",
        "key.converter=org.apache.kafka.connect.converters.ByteArrayConverter",
        "value.converter=org.apache.kafka.connect.converters.ByteArrayConverter",
        "producer.linger.ms=20",
        "producer.batch.size=524288",
    ];
    let java = Contender::Connect.java(job, folder);
    let connect = Connect::launch(java, &job.brokers, folder, "ConnectSource", &settings);
    let connector = json!({ "name": job.topic, "config": {
        "connector.class": "ConnectSource",
        "exactly.once.support": "required",
        "transaction.boundary": "interval",
        "transaction.boundary.interval.ms": job.commit_millis.to_string(),
    }});
    let reply = request(&connect.address, "POST", "/connectors", &[], &connector.to_string());
    assert_eq!(reply.code, 201, "{}", reply.text);
    connect.process
}
