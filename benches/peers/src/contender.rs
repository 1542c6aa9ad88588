//! Starts each contender as a process of its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_kinesis_fake::STREAM;
use shardgate_test_rig::{Connect, Process, request};

use crate::tls::Tls;
use crate::trial::Setup;
use crate::workload::Job;

/// The heap and the collector with which Flink took the least CPU time on a backlog.
pub const JAVA_OPTIONS: &str = "-Xms1g -Xmx1g -XX:+UseParallelGC";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Worker,
    /// The worker, with a `jq` transform in place of `mask_field`.
    WorkerWithJq,
    Flink,
    Connect,
    /// Another build of the worker, by its path.
    Baseline(&'static str),
}

impl Contender {
    pub const ALL: [Self; 4] = [Self::Worker, Self::WorkerWithJq, Self::Flink, Self::Connect];

    pub fn name(self) -> &'static str {
        match self {
            Self::Worker => "shardgate",
            Self::WorkerWithJq => "shardgate-jq",
            Self::Flink => "flink",
            Self::Connect => "connect",
            Self::Baseline(path) => path,
        }
    }

    pub fn is_peer(self) -> bool {
        matches!(self, Self::Flink | Self::Connect)
    }

    /// Starts the contender, which logs to the file `log` in `folder`.
    pub fn start(self, job: &Job, setup: &Setup, folder: &Path) -> Process {
        let tls = setup.tls.as_ref();
        let ours = std::env::current_exe().unwrap().with_file_name("shardgate");
        let mut command = match self {
            Self::Worker => worker(&ours, job, &setup.data.transforms(), tls, folder),
            Self::Baseline(path) => {
                worker(path.as_ref(), job, &setup.data.transforms(), tls, folder)
            }
            Self::WorkerWithJq => {
                let jq = json!([{ "type": "jq", "value": r#".status = """# }]);
                worker(&ours, job, &jq, tls, folder)
            }
            Self::Flink => {
                let mut java = self.java(job, setup, folder);
                java.arg("FlinkJob");
                java
            }
            Self::Connect => return connect(self.java(job, setup, folder), job, folder),
        };
        let log = File::create(folder.join("log")).unwrap();
        Process::start(command.stdout(log.try_clone().unwrap()).stderr(log))
    }

    fn java(self, job: &Job, setup: &Setup, folder: &Path) -> Command {
        let peers = std::env::var("SHARDGATE_PEERS").expect("use benches/peers/run");
        let (own, folder) = (format!("{peers}/{}", self.name()), folder.display());
        let mut java = Command::new("java");
        java.args(setup.java_options.split_whitespace());
        // The compilers' threads must stay, so that their time can be told from the rest.
        java.arg("-XX:-UseDynamicNumberOfCompilerThreads");
        java.args(setup.tls.iter().flat_map(Tls::java_options));
        java.args(["-cp", &format!("{own}/jars/*:{own}/classes:{folder}")]);
        java.arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn");
        java.arg(format!("-Djava.io.tmpdir={folder}"));
        for (name, value) in json!(job).as_object().unwrap() {
            java.arg(format!("-Dwork.{name}={}", value.to_string().trim_matches('"')));
        }
        java
    }
}

/// Sets only what the workload states. Everything else has its default.
fn worker(
    program: &Path,
    job: &Job,
    transforms: &Value,
    tls: Option<&Tls>,
    folder: &Path,
) -> Command {
    let mut source = match job.reads_kafka {
        true => json!({ "type": "kafka", "brokers": job.brokers, "topics": [job.input] }),
        false => json!({ "type": "kinesis", "stream": STREAM, "endpoint": job.endpoint }),
    };
    if job.poll_millis != Job::DEFAULT_POLL_MILLIS {
        source["poll_interval"] = json!(format!("{}ms", job.poll_millis));
    }
    let mut sink = json!({ "type": "kafka", "brokers": job.brokers, "topic": job.topic });
    if job.has_tls {
        sink["tls"] = json!(true);
        sink["properties"] = json!({ "compression.type": "lz4" });
    }
    let pipeline = json!({
        "name": job.topic,
        "source": source,
        "transforms": transforms,
        "sink": sink,
        "commit": { "interval": format!("{}ms", job.commit_millis) },
    });
    fs::write(folder.join("pipeline.json"), pipeline.to_string()).unwrap();
    fs::write(folder.join("worker.json"), json!({ "cluster": job.topic }).to_string()).unwrap();
    let mut command = Command::new(program);
    command.args(["run", "pipeline.json", "--config", "worker.json", "--listen", "127.0.0.1:0"]);
    command.envs(tls.map(|tls| ("SSL_CERT_FILE", tls.certificate()))).current_dir(folder);
    command
}

fn connect(java: Command, job: &Job, folder: &Path) -> Process {
    let mut settings = vec![
        "exactly.once.source.support=enabled",
        "key.converter=org.apache.kafka.connect.converters.ByteArrayConverter",
        "value.converter=org.apache.kafka.connect.converters.ByteArrayConverter",
        "producer.linger.ms=20",
        "producer.batch.size=524288",
    ];
    if job.has_tls {
        settings.extend([
            "security.protocol=SSL",
            "admin.security.protocol=SSL",
            "consumer.security.protocol=SSL",
            "producer.security.protocol=SSL",
            "producer.compression.type=lz4",
        ]);
    }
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
