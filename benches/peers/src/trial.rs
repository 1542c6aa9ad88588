//! One contender on one workload, once.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use shardgate_test_rig::{Kafka, Process};
use tempfile::TempDir;

use crate::checker::Checker;
use crate::contender::Contender;
use crate::data::{Data, key};
use crate::replay::Replay;
use crate::workload::{Job, PARTITIONS, Source};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Figures {
    pub per_cpu_second: f64,
    pub per_second: f64,
    /// Of one shard.
    pub polls_per_second: f64,
    pub peak_mib: f64,
    pub first_record_seconds: f64,
    /// The median and the 99th percentile from put to visible. A backlog has none.
    pub wait_millis: Option<[f64; 2]>,
}

/// Prints the contender's log if the trial fails.
struct Folder(TempDir);

impl Drop for Folder {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", std::fs::read_to_string(self.0.path().join("log")).unwrap_or_default());
        }
    }
}

/// Each shard's Kinesis records before those `measured` warm the contender up.
pub fn run(contender: Contender, data: &Arc<Data>, measured: Range<usize>) -> Figures {
    let (kafka, workload, folder) =
        (Kafka::shared(), data.workload, Folder(TempDir::new().unwrap()));
    let mut job = Job::new(&workload, &kafka.brokers, "");
    kafka.create_topic(&job.topic, PARTITIONS, &[]);
    let mut checker = Checker::new(&kafka, &job.topic, data);
    let input = (workload.source == Source::Kafka).then(|| Input::new(&kafka, &job, data));
    let replay = Replay::start(Arc::clone(data));
    job.endpoint.clone_from(&replay.endpoint);
    let (warm, end) = (workload.records_in(measured.start), workload.records_in(measured.end));

    replay.stream.released.store(measured.start, SeqCst);
    let (process, first_record) = thread::scope(|scope| {
        scope.spawn(|| input.as_ref().map(|input| input.trickle(measured.start)));
        let process = contender.start(&job, &data.transforms(), folder.0.path());
        checker.wait_for(1, drop);
        let first_record = replay.stream.began.elapsed();
        checker.wait_for(warm, drop);
        (process, first_record)
    });

    input.as_ref().inspect(|input| input.write(warm..end));
    let (cpu_before, began, mut waits) = (own_time(&process), Instant::now(), Vec::new());
    input.as_ref().inspect(|input| input.commit());
    replay.stream.polls.store(0, SeqCst);
    replay.stream.released.store(measured.end, SeqCst);
    checker
        .wait_for(end, |number| waits.extend(replay.stream.put_at(number).map(|at| at.elapsed())));
    let (cpu, elapsed) = (own_time(&process) - cpu_before, began.elapsed());
    let polls = replay.stream.polls.load(SeqCst) as f64 / workload.shards as f64;

    checker.finish();
    waits.sort();
    let wait = |share: usize| waits[waits.len() * share / 100].as_secs_f64() * 1000.0;
    let figures = Figures {
        per_cpu_second: (end - warm) as f64 / cpu.as_secs_f64(),
        per_second: (end - warm) as f64 / elapsed.as_secs_f64(),
        polls_per_second: polls / elapsed.as_secs_f64(),
        peak_mib: process.peak_memory(),
        first_record_seconds: first_record.as_secs_f64(),
        wait_millis: (!waits.is_empty()).then(|| [50, 99].map(wait)),
    };
    drop(process);
    kafka.delete_topics(&[&job.topic, &job.input]);
    figures
}

/// Without that of Java's compilers, which a long run would not have.
fn own_time(process: &Process) -> Duration {
    process.cpu_time() - process.cpu_time_of_threads(|name| name.contains(" CompilerThre"))
}

/// The topic that a Kafka source reads. A transaction holds its backlog back until all is written.
struct Input<'a> {
    producer: BaseProducer,
    topic: String,
    data: &'a Data,
}

impl<'a> Input<'a> {
    fn new(kafka: &Kafka, job: &Job, data: &'a Data) -> Self {
        kafka.create_topic(&job.input, job.shards as i32, &[]);
        let mut config = kafka.config();
        config.set("transactional.id", &job.input).set("linger.ms", "50");
        let producer: BaseProducer = config.create().unwrap();
        producer.init_transactions(TIMEOUT).unwrap();
        Self { producer, topic: job.input.clone(), data }
    }

    /// Writes each partition's first `entries` at a shard's rate, which gives Java time to warm up.
    fn trickle(&self, entries: usize) {
        let (workload, began) = (&self.data.workload, Instant::now());
        let step = workload.entries_in(1);
        for (second, first) in (0..).zip((0..entries).step_by(step)) {
            thread::sleep(Duration::from_secs(second).saturating_sub(began.elapsed()));
            self.write(workload.records_in(first)..workload.records_in(first + step));
            self.commit();
        }
    }

    fn write(&self, numbers: Range<usize>) {
        self.producer.begin_transaction().unwrap();
        for number in numbers {
            let key = key(number);
            let record = BaseRecord::to(&self.topic).key(&key).payload(self.data.value(number));
            let record = record.partition((number % self.data.workload.shards) as i32);
            self.producer.send(record.timestamp(self.data.timestamp(number))).unwrap();
            while self.producer.in_flight_count() > 50_000 {
                self.producer.poll(Duration::from_millis(5));
            }
        }
        self.producer.flush(TIMEOUT).unwrap();
    }

    fn commit(&self) {
        self.producer.commit_transaction(TIMEOUT).unwrap();
    }
}
