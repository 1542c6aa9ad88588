//! The fixture for one pipeline. By default, the pipeline reads a fake Kinesis and writes to a real
//! Kafka.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_kinesis_fake::{ACCOUNT, FakeKinesis, STREAM, Shard, aggregate};
use tempfile::TempDir;

use crate::{Isolation, Kafka, Ledger, Message, Printed, Running, Tail, Worker, wait_until};

pub struct Rig {
    pub kafka: Kafka,
    pub kinesis: FakeKinesis,
    pub ledger: Ledger,
    /// The pipeline file and the worker file of the next worker to start.
    pub pipeline: Value,
    pub worker_file: Value,
    /// The name of the pipeline, and of its topic.
    pub name: String,
    /// The cluster's name. Each test has its own, since a cluster's workers share their pipelines.
    pub cluster: String,
    /// Whether workers join one group. If not, each worker believes that it owns all tasks, and
    /// does not wait for a killed worker's session to expire.
    pub shares_tasks: bool,
    /// The paths to pass to workers instead of a file made from `pipeline`.
    pub paths: Option<Vec<PathBuf>>,
    /// The binary of the next worker to start.
    pub program: PathBuf,
    /// Variables for every worker and command.
    pub environment: Vec<(&'static str, String)>,
    folder: TempDir,
    started: usize,
}

/// One value of a shard's key in the checkpoint topic.
#[derive(Debug)]
pub struct Checkpoint {
    pub stage: String,
    pub position: Value,
    pub value: Value,
    /// The number of offset gaps that transaction markers left before this checkpoint. With one
    /// task, this numbers the transactions.
    pub transaction: usize,
}

/// A fault that the gated worker injects instead of committing normally.
#[derive(Clone, Copy, Debug)]
pub enum Gate {
    /// Holds each commit that has records.
    HoldRecords,
    /// Holds each commit that has a `SHARD_END`.
    HoldEnds,
    /// Holds each commit that makes a generation ready.
    HoldReady,
    /// Holds the writer after each commit that completes the copy of a parent's state.
    HoldAfterInheriting,
    /// Holds each write to a topic whose name ends in `-stuck`.
    HoldStuckTopic,
    /// Once: commits records, and reports a failure.
    LoseReply,
    /// Once: reports a failure without committing the records.
    LoseRequest,
    /// Once: adds a checkpoint entry that the producer refuses as it is sent.
    SpoilCheckpoint,
}

impl Rig {
    /// `program` is the `shardgate` binary.
    pub fn new(program: &str, kafka: Kafka, shards: usize) -> Self {
        let (name, kinesis) =
            (format!("t{:08x}", fastrand::u32(..)), FakeKinesis::start(shards).unwrap());
        Self {
            pipeline: json!({
                "name": name,
                "source": { "type": "kinesis", "stream": STREAM, "endpoint": kinesis.endpoint() },
                "sink": { "type": "kafka", "brokers": kafka.brokers, "topic": name },
            }),
            worker_file: json!({ "cluster": format!("c{name}") }),
            cluster: format!("c{name}"),
            shares_tasks: false,
            paths: None,
            ledger: Ledger::default(),
            program: program.into(),
            environment: Vec::new(),
            folder: TempDir::new().unwrap(),
            started: 0,
            kafka,
            kinesis,
            name,
        }
    }

    pub fn start(&mut self) -> Worker {
        self.start_with(&[])
    }

    /// Starts a worker with its own small file system at `mount`. Linux only.
    pub fn start_with_disk(&mut self, mount: &Path, size: &str) -> Worker {
        fs::create_dir_all(mount).unwrap();
        let script = format!("mount -t tmpfs -o size={size} none \"$0\" && exec \"$@\"");
        let mut command = Command::new("unshare");
        self.launch(
            command
                .args(["--map-root-user", "--mount", "sh", "-c", &script])
                .arg(mount)
                .arg(&self.program),
        )
    }

    /// Starts a worker under this soft limit on open files.
    pub fn start_with_soft_limit(&mut self, files: usize) -> Worker {
        self.start_after(Command::new("sh"), &format!("ulimit -Sn {files}"))
    }

    /// Starts a worker that sees a container memory limit of this size. Linux only.
    pub fn start_in_container(&mut self, mebibytes: usize) -> Worker {
        let mut shell = Command::new("unshare");
        shell.args(["--map-root-user", "--mount", "sh"]);
        let limit = mebibytes << 20;
        self.start_after(
            shell,
            &format!(
                "mount -t tmpfs none /sys/fs/cgroup && echo {limit} >/sys/fs/cgroup/memory.max"
            ),
        )
    }

    fn start_after(&mut self, mut shell: Command, script: &str) -> Worker {
        self.launch(
            shell.args(["-c", &format!("{script} && exec \"$0\" \"$@\"")]).arg(&self.program),
        )
    }

    pub fn start_with(&mut self, environment: &[(&str, &str)]) -> Worker {
        self.launch(Command::new(&self.program).envs(environment.iter().copied()))
    }

    /// Starts a worker that obeys [`Gate`]s. It is otherwise identical to the real worker.
    pub fn start_gated(&mut self) -> Worker {
        let program = self.program.with_file_name("examples/gated-worker");
        self.launch(Command::new(program).env("GATES", self.folder.path()))
    }

    fn launch(&mut self, command: &mut Command) -> Worker {
        self.started += 1;
        command.envs(self.environment.clone());
        let file = |name: &str| self.folder.path().join(format!("{}-{name}", self.started));
        fs::write(file("pipeline.json"), self.pipeline.to_string()).unwrap();
        let mut worker_file = self.worker_file.clone();
        if !self.shares_tasks {
            worker_file["names"]["group"] = json!(format!("{}-{}", self.cluster, self.started));
        }
        fs::write(file("worker.json"), worker_file.to_string()).unwrap();
        let paths = self.paths.clone().unwrap_or(vec![file("pipeline.json")]);
        Worker::start(
            command.arg("run").args(paths).arg("--config").arg(file("worker.json")),
            file("log"),
        )
    }

    /// Runs `shardgate COMMAND PIPELINE_FILE FLAGS`. `command` is one or two words.
    #[track_caller]
    pub fn tool(&self, command: &str, flags: &[&str]) -> Printed {
        self.start_tool(command, flags).finish()
    }

    pub fn start_tool(&self, command: &str, flags: &[&str]) -> Running {
        self.launch_tool(&mut Command::new(&self.program), command, flags)
    }

    /// Like [`start_tool`](Self::start_tool), with a program that obeys [`Gate`]s.
    pub fn start_gated_tool(&self, command: &str, flags: &[&str]) -> Running {
        let program = self.program.with_file_name("examples/gated-worker");
        self.launch_tool(Command::new(program).env("GATES", self.folder.path()), command, flags)
    }

    fn launch_tool(&self, program: &mut Command, command: &str, flags: &[&str]) -> Running {
        let [pipeline, worker] = [&self.pipeline, &self.worker_file].map(|content| {
            let file = self.folder().join(format!("{:08x}.json", fastrand::u32(..)));
            fs::write(&file, content.to_string()).map(|()| file).unwrap()
        });
        program.envs(self.environment.clone());
        Running::start(
            program.args(command.split(' ')).arg(pipeline).arg("--config").arg(worker).args(flags),
        )
    }

    /// The topics of this test that exist.
    pub fn topics(&self) -> Vec<String> {
        let mut all = self.kafka.topics();
        all.retain(|topic| topic.contains(&self.name));
        all
    }

    /// Lets workers share tasks, with a short session.
    pub fn clustered(mut self) -> Self {
        self.shares_tasks = true;
        self.worker_file["session_timeout"] = json!("4s");
        self
    }

    /// Lets workers start without any pipeline file. Returns the pipeline as a flat config.
    pub fn without_files(&mut self) -> Value {
        self.paths = Some(Vec::new());
        self.worker_file["kafka"] = json!({ "brokers": self.kafka.brokers });
        json!({ "connector.class": "kinesis", "source.stream": STREAM, "source.endpoint": self.kinesis.endpoint(), "topic": self.name })
    }

    /// Replaces the pipeline with `count` copies that all write to its topic. Each copy reads a new
    /// stream with one shard, and the streams' indexes start at 1. Returns the copies' names.
    pub fn copy_pipeline(&mut self, count: usize) -> Vec<String> {
        let names: Vec<_> = (0..count).map(|index| format!("p{index}")).collect();
        let documents = names.iter().map(|name| {
            let mut pipeline = self.pipeline.clone();
            self.kinesis.add_stream(ACCOUNT, name, 1);
            (pipeline["name"], pipeline["source"]["stream"]) = (json!(name), json!(name));
            format!("---\n{pipeline}\n")
        });
        let file = self.folder().join("all.yaml");
        fs::write(&file, documents.collect::<String>()).unwrap();
        self.paths = Some(vec![file]);
        names
    }

    /// Makes a checkpoint topic too long to share a consumer, as it is after some minutes of commits.
    pub fn lengthen_log(&self, pipeline: &str) {
        let topic = format!("{}.{pipeline}.checkpoints", self.cluster);
        let claim =
            || BaseRecord::to(&topic).key(r#"["claim","observer"]"#).payload(r#"{"version":1}"#);
        self.kafka.send(std::iter::repeat_with(claim).take(10_001));
    }

    /// Ends the rig, and keeps its broker.
    pub fn into_kafka(self) -> Kafka {
        self.kafka
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn close_gate(&self, gate: Gate) {
        fs::write(self.folder().join(format!("{gate:?}")), "").unwrap();
    }

    pub fn open_gate(&self, gate: Gate) {
        fs::remove_file(self.folder().join(format!("{gate:?}"))).unwrap();
    }

    /// Puts `count` records, whose keys are the same from call to call.
    pub fn put(&mut self, count: usize) {
        self.kinesis.stream(|stream| {
            for index in 0..count {
                let key = format!("key-{}", index % 50);
                stream.put(&key, self.ledger.next(&key).into_bytes());
            }
        });
    }

    /// Makes the source a new topic, and returns its name.
    pub fn read_from_kafka(&mut self, kafka: &Kafka, partitions: i32) -> String {
        let topic = format!("{}.in", self.name);
        kafka.create_topic(&topic, partitions, &[]);
        self.pipeline["source"] =
            json!({ "type": "kafka", "brokers": kafka.brokers, "topics": [topic] });
        topic
    }

    /// Like [`put`](Self::put), but writes to a Kafka topic.
    pub fn produce(&mut self, kafka: &Kafka, topic: &str, count: usize) {
        let keys = (0..count).map(|index| format!("key-{}", index % 50));
        let records: Vec<_> = keys.map(|key| (self.ledger.next(&key), key)).collect();
        kafka
            .send(records.iter().map(|(value, key)| BaseRecord::to(topic).key(key).payload(value)));
    }

    /// Makes the source a file with these lines, and returns its path.
    pub fn read_from_file(&mut self, lines: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder().join("in.jsonl");
        fs::write(&path, lines).unwrap();
        self.pipeline["source"] = json!({ "type": "file", "path": path });
        path
    }

    /// Puts `count` records with one key in a shard of the stream with this index.
    pub fn put_in(&mut self, stream: usize, shard: usize, count: usize) {
        let key = format!("in-{stream}-{shard}");
        for _ in 0..count {
            let value = self.ledger.next(&key).into_bytes();
            self.kinesis.stream_at(stream, |stream| stream.put_in(shard, &key, value));
        }
    }

    /// Sets these keys of the source. A null removes a key.
    pub fn source(&mut self, keys: Value) {
        merge(&mut self.pipeline["source"], keys);
    }

    /// Sets these keys of the sink. A null removes a key.
    pub fn sink(&mut self, keys: Value) {
        merge(&mut self.pipeline["sink"], keys);
    }

    /// Puts one aggregate with a record for each of `keys`, in the shard of the first key.
    pub fn put_aggregate(&mut self, keys: &[impl AsRef<str>]) -> String {
        let records: Vec<_> =
            keys.iter().map(|key| (key, self.ledger.next(key.as_ref()))).collect();
        self.kinesis.stream(|stream| {
            stream.put_in(stream.shard_for(keys[0].as_ref()), "a", aggregate(&records))
        })
    }

    pub fn tail(&self, isolation: Isolation) -> Tail {
        self.kafka.tail(&self.name, isolation)
    }

    pub fn read(&self, isolation: Isolation) -> Vec<Message> {
        self.kafka.read(&self.name, isolation)
    }

    /// Waits until as many records are visible as were put.
    #[track_caller]
    pub fn wait_for_all(&self) {
        self.tail(Isolation::Committed).wait_for(self.ledger.count());
    }

    /// Waits for every record, stops the worker, and checks the topic against what was put.
    #[track_caller]
    pub fn finish(&self, worker: Worker) -> Vec<Message> {
        self.wait_for_all();
        worker.stop();
        let messages = self.read(Isolation::Committed);
        self.ledger.assert_matches(&messages);
        messages
    }

    /// Gives the pipeline a dead-letter topic, and returns its name.
    pub fn keep_dead_letters(&mut self) -> String {
        let topic = format!("{}.dlq", self.name);
        self.pipeline["errors"]["dead_letter_topic"] = json!(topic);
        topic
    }

    /// The keys of the shard's state entries that are committed and not deleted.
    pub fn state(&self, shard: usize) -> BTreeSet<String> {
        let mut keys = BTreeSet::new();
        for message in self.kafka.read(&self.checkpoint_topic(), Isolation::Committed) {
            if message.key.starts_with("[\"state\"") && message.key.contains(&Shard::id(shard)) {
                if message.nulls.1 {
                    keys.remove(&message.key)
                } else {
                    keys.insert(message.key)
                };
            }
        }
        keys
    }

    pub fn checkpoint_topic(&self) -> String {
        format!("{}.{}.checkpoints", self.cluster, self.name)
    }

    pub fn transactional_id(&self, task: u32) -> String {
        format!("{}.{}.task-{task}", self.cluster, self.name)
    }

    pub fn checkpoint_key(&self, shard: usize) -> String {
        json!(["split", self.kinesis.stream(|stream| stream.identity()), Shard::id(shard)])
            .to_string()
    }

    /// The shard's committed checkpoints, oldest first.
    pub fn checkpoints(&self, shard: usize) -> Vec<Checkpoint> {
        let key = self.checkpoint_key(shard);
        let messages = self.kafka.read(&self.checkpoint_topic(), Isolation::Committed);
        let of_shard = messages.into_iter().enumerate().filter(|(_, message)| message.key == key);
        let parse = |(index, message): (usize, Message)| {
            let value: Value = serde_json::from_str(&message.value).unwrap_or_default();
            Checkpoint {
                stage: value["stage"].as_str().unwrap_or_default().to_owned(),
                position: value["position"].clone(),
                transaction: message.offset as usize - index,
                value,
            }
        };
        of_shard.map(parse).collect()
    }

    /// Stores the shard's newest checkpoint again, with `change` made to it.
    pub fn edit_checkpoint(&self, shard: usize, change: impl FnOnce(&mut Value)) {
        let mut value = self.checkpoints(shard).pop().unwrap().value;
        change(&mut value);
        self.kafka.produce(
            &self.checkpoint_topic(),
            &self.checkpoint_key(shard),
            &value.to_string(),
        );
    }

    #[track_caller]
    pub fn wait_for_stage(&self, shard: usize, stage: &str) {
        let has_stage =
            || self.checkpoints(shard).iter().any(|checkpoint| checkpoint.stage == stage);
        wait_until(&format!("shard {shard} is stored as {stage}"), has_stage);
    }

    /// The keys of the generation records, oldest first.
    pub fn generations(&self) -> Vec<String> {
        let messages = self.kafka.read(&self.checkpoint_topic(), Isolation::Committed);
        let parts =
            messages.iter().map(|message| serde_json::from_str::<Value>(&message.key).unwrap());
        parts
            .filter(|key| key[0] == "generation")
            .map(|key| format!("{} {}", key[1], key[2].as_str().unwrap()))
            .collect()
    }
}

fn merge(section: &mut Value, keys: Value) {
    let section = section.as_object_mut().unwrap();
    section.extend(keys.as_object().unwrap().clone());
    section.retain(|_, value| !value.is_null());
}
