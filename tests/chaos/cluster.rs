//! The brokers, the workers, and the proxies between them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, Producer};
use serde_json::json;
use shardgate_kinesis_fake::{FakeKinesis, STREAM};
use shardgate_test_rig::{
    Kafka, NO_COMPACTION, Printed, Proxy, Running, Service, Worker, free_port, release_program,
    wait_until,
};
use tempfile::TempDir;

use crate::Verdict;

/// Of brokers, and of workers.
pub const COUNT: usize = 3;
pub const PARTITIONS: usize = 4;
pub const PIPELINES: [&str; 2] = ["plain", "batches"];
pub const SECOND_STREAM: &str = "events";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Faults,
    /// The first workers are the last release's.
    Upgrade,
    /// The brokers compact nothing.
    Soak,
}

pub struct Cluster {
    /// Which workers are the last release's. Each is replaced with this build when it next starts.
    pub is_release: [bool; COUNT],
    /// Dead ones are `None`.
    pub workers: [Option<Worker>; COUNT],
    pub brokers: [Kafka; COUNT],
    /// For each broker: the way to it from each worker, and last from the other brokers.
    pub to_brokers: [[Proxy; COUNT + 1]; COUNT],
    /// For each worker.
    pub to_kinesis: [Proxy; COUNT],
    folder: TempDir,
    starts: usize,
    /// Which of the two pipelines uses fan-out.
    fan_out: usize,
}

impl Cluster {
    pub fn start(kinesis: &FakeKinesis, mode: Mode) -> Self {
        let controllers = [(); COUNT].map(|()| free_port());
        let backends =
            [(); COUNT].map(|()| [(); COUNT + 1].map(|()| format!("127.0.0.1:{}", free_port())));
        let to_brokers =
            backends.each_ref().map(|all| all.each_ref().map(|one| Proxy::for_kafka(one)));
        let brokers =
            std::array::from_fn(|id| broker(id, controllers, &backends[id], &to_brokers[id], mode));
        let mut cluster = Self {
            is_release: [false; COUNT],
            workers: Default::default(),
            brokers,
            to_brokers,
            to_kinesis: [(); COUNT].map(|()| Proxy::start(&kinesis.endpoint()["http://".len()..])),
            folder: TempDir::new().unwrap(),
            starts: 0,
            fan_out: fastrand::usize(..2),
        };
        cluster.brokers.iter_mut().for_each(Kafka::launch);
        cluster.wait_for_brokers();

        let kafka = json!({ "brokers": "${BROKERS}" });
        cluster.write("worker", json!({ "session_timeout": "4s", "kafka": kafka }));
        (0..PIPELINES.len()).for_each(|pipeline| cluster.define(pipeline, 3));
        if mode == Mode::Upgrade {
            cluster.brokers.iter().for_each(|broker| broker.set_service(Service::SelfManaged));
            (0..COUNT).for_each(|number| cluster.launch(number, release_program(), "release"));
            cluster.is_release = [true; COUNT];
        } else {
            (0..COUNT).for_each(|number| cluster.start_worker(number));
        }
        cluster
    }

    /// It goes around the proxies.
    pub fn client(&self) -> ClientConfig {
        let mut config = self.brokers[0].config();
        config.set("bootstrap.servers", self.brokers.each_ref().map(|one| &*one.brokers).join(","));
        config
    }

    /// Until every partition has three replicas in sync.
    pub fn wait_for_brokers(&self) {
        let probe: BaseProducer = self.client().create().unwrap();
        wait_until("all replicas are in sync", || {
            probe.client().fetch_metadata(None, Duration::from_secs(2)).is_ok_and(|all| {
                let mut partitions = all.topics().iter().flat_map(|topic| topic.partitions());
                all.brokers().len() == COUNT && partitions.all(|each| each.isr().len() == COUNT)
            })
        });
    }

    /// The broker that coordinates the transactions of this pipeline's task 0.
    pub fn coordinator(&self, pipeline: &str) -> Option<usize> {
        let id = format!("shardgate.{pipeline}.task-0");
        let hash =
            id.bytes().fold(0_i32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let probe: BaseProducer = self.client().create().unwrap();
        let found = probe
            .client()
            .fetch_metadata(Some("__transaction_state"), Duration::from_secs(1))
            .ok()?;
        let number = (hash.unsigned_abs() as usize % COUNT) as i32;
        let partition =
            found.topics().first()?.partitions().iter().find(|each| each.id() == number)?;
        partition.leader().try_into().ok()
    }

    /// Writes the file of one of the [`PIPELINES`], which the workers watch.
    pub fn define(&self, pipeline: usize, tasks: u32) {
        let (name, stream) = (PIPELINES[pipeline], [STREAM, SECOND_STREAM][pipeline]);
        let mode = if pipeline == self.fan_out { "fan_out" } else { "polling" };
        let mut file = json!({
            "name": name,
            "tasks": tasks,
            "source": { "type": "kinesis", "stream": stream, "endpoint": "${KINESIS}", "mode": mode },
            "sink": { "type": "kafka", "topic": name, "partitions": PARTITIONS },
        });
        if stream == SECOND_STREAM {
            file["commit"] = json!({ "interval": "400ms" });
            file["errors"] = json!({ "dead_letter_topic": "letters" });
            file["transforms"] = json!([
                { "type": "dedupe", "by": ".", "ttl": "20s" },
                { "type": "batch", "format": "lines", "max_count": 3, "max_wait": "700ms" },
            ]);
        }
        self.write(name, file);
    }

    fn write(&self, name: &str, content: serde_json::Value) {
        let (draft, folder) = (self.folder.path().join("draft"), self.folder.path().join("files"));
        fs::create_dir_all(&folder).and(fs::write(&draft, content.to_string())).unwrap();
        fs::rename(draft, folder.join(format!("{name}.yaml"))).unwrap();
    }

    pub fn start_worker(&mut self, number: usize) {
        self.is_release[number] = false;
        self.launch(number, env!("CARGO_BIN_EXE_shardgate").into(), "worker");
    }

    fn launch(&mut self, number: usize, program: PathBuf, kind: &str) {
        self.starts += 1;
        let mut command = Command::new(program);
        command.env("RUST_LOG", "info,shardgate_log=debug");
        command.arg("run").arg(self.folder.path().join("files"));
        command.env(
            "BROKERS",
            self.to_brokers.each_ref().map(|ways| &*ways[number].address).join(","),
        );
        command.env("KINESIS", format!("http://{}", self.to_kinesis[number].address));
        let log = self.folder.path().join(format!("{kind}-{number}-{:04}.log", self.starts));
        self.workers[number] = Some(Worker::start(&mut command, log));
    }

    /// Runs `shardgate verify` on one of the [`PIPELINES`].
    pub fn verify(&self, pipeline: &str) -> Printed {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardgate"));
        command.args(["verify", &format!("{pipeline}.yaml"), "--config", "worker.yaml"]);
        command.env("BROKERS", self.brokers.each_ref().map(|one| &*one.brokers).join(","));
        command.env("KINESIS", format!("http://{}", self.to_kinesis[0].address));
        Running::start(command.current_dir(self.folder.path().join("files"))).finish()
    }

    pub fn stop_workers(&mut self) {
        self.workers.iter_mut().filter_map(Option::take).for_each(Worker::stop);
    }

    fn logs(&self) -> impl Iterator<Item = PathBuf> {
        let files = fs::read_dir(self.folder.path()).unwrap().flatten().map(|file| file.path());
        files.filter(|file| file.extension().is_some_and(|extension| extension == "log"))
    }

    /// How many lines of the workers' logs hold `text`.
    pub fn count_in_logs(&self, text: &str) -> usize {
        self.logs().map(|file| fs::read_to_string(file).unwrap().matches(text).count()).sum()
    }

    /// A task that has failed for good runs again when it moves, so only the log shows it.
    pub fn check_logs(&self) -> Verdict {
        self.logs().try_for_each(|file| {
            // The release stops its tasks when it meets format 2.
            let is_release = file.file_name().unwrap().to_string_lossy().starts_with("release");
            let is_expected = |line: &str| {
                is_release && (line.contains("format version 2") || line.contains("unknown kind"))
            };
            let is_bad = |line: &&str| {
                line.contains("panicked")
                    || line.contains(r#""level":"ERROR""#) && !is_expected(line)
            };
            match fs::read_to_string(&file).unwrap().lines().find(is_bad) {
                Some(line) => Err(format!("{} has {line}", file.file_name().unwrap().display())),
                None => Ok(()),
            }
        })
    }

    /// Copies the workers' logs to where they outlast the run.
    pub fn keep_logs(&self) -> PathBuf {
        let kept = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("chaos-logs");
        let _ = fs::remove_dir_all(&kept);
        fs::create_dir_all(&kept).unwrap();
        self.logs().for_each(|file| _ = fs::copy(&file, kept.join(file.file_name().unwrap())));
        kept
    }
}

pub fn checkpoint_topic(pipeline: &str) -> String {
    format!("shardgate.{pipeline}.checkpoints")
}

fn broker(
    id: usize,
    controllers: [u16; COUNT],
    backends: &[String],
    proxies: &[Proxy],
    mode: Mode,
) -> Kafka {
    let list =
        |item: &dyn Fn(usize) -> String, count| (0..count).map(item).collect::<Vec<_>>().join(",");
    let ways =
        |item: &dyn Fn(usize) -> String| list(&|way| format!("WAY{way}:{}", item(way)), COUNT + 1);
    let voters = list(&|id| format!("{id}@127.0.0.1:{}", controllers[id]), COUNT);
    let settings: &[&str] = &[
        &format!("node.id={id}"),
        &format!("controller.quorum.voters={voters}"),
        &format!("listeners={}", ways(&|way| format!("//{}", backends[way]))),
        &format!(
            "advertised.listeners=PLAINTEXT://{{brokers}},{}",
            ways(&|way| format!("//{}", proxies[way].address))
        ),
        &format!(
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,{}",
            ways(&|_| "PLAINTEXT".into())
        ),
        &format!("inter.broker.listener.name=WAY{COUNT}"),
        &format!("num.partitions={PARTITIONS}"),
        &format!("transaction.state.log.num.partitions={COUNT}"),
        "transaction.state.log.replication.factor=3",
        "transaction.state.log.min.isr=2",
        "offsets.topic.replication.factor=3",
        "min.insync.replicas=2",
        "replica.lag.time.max.ms=4000",
        "leader.imbalance.check.interval.seconds=10",
        "num.network.threads=1",
        // Under faults, compaction runs throughout. The brokers' policy lets no topic ask for that.
        if mode == Mode::Soak { NO_COMPACTION } else { "log.cleaner.max.compaction.lag.ms=5000" },
    ];
    Kafka::with_controller(controllers[id], settings)
}
