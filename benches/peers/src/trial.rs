//! One process of one contender, which works through the rounds of one workload.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use shardgate_test_rig::{Kafka, Process};
use tempfile::TempDir;

use crate::checker::Checker;
use crate::contender::Contender;
use crate::data::Data;
use crate::input_topic::InputTopic;
use crate::replay::Replay;
use crate::report::{Round, Row};
use crate::tls::Tls;
use crate::workload::{Job, PARTITIONS};

/// What the contenders of one workload share.
pub struct Setup {
    pub kafka: Kafka,
    pub tls: Option<Tls>,
    pub data: Arc<Data>,
    pub java_options: String,
}

pub struct Trial<'a> {
    contender: Contender,
    setup: &'a Setup,
    job: Job,
    process: Process,
    checker: Checker<'a>,
    replay: Replay,
    input: Option<InputTopic<'a>>,
    /// The Kinesis records of each shard that earlier rounds have covered.
    entries: usize,
    rounds: Vec<Round>,
    _folder: Folder,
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

impl<'a> Trial<'a> {
    pub fn start(contender: Contender, setup: &'a Setup) -> Self {
        let Setup { kafka, tls, data, .. } = setup;
        let folder = Folder(TempDir::new().unwrap());
        let brokers = tls.as_ref().map_or(&kafka.brokers, |tls| &tls.brokers);
        let mut job = Job::new(&data.workload, brokers);
        kafka.create_topic(&job.topic, PARTITIONS, &[]);
        let checker = Checker::new(kafka, &job.topic, data);
        let input = job.reads_kafka.then(|| InputTopic::create(kafka, &job.input, data));
        let replay = Replay::start(Arc::clone(data), tls.as_ref().map(Tls::acceptor));
        job.endpoint.clone_from(&replay.endpoint);
        Self {
            process: contender.start(&job, setup, folder.0.path()),
            contender,
            setup,
            job,
            checker,
            replay,
            input,
            entries: 0,
            rounds: Vec::new(),
            _folder: folder,
        }
    }

    /// Releases one round of records, and waits until all of them are visible in Kafka.
    pub fn run_round(&mut self) {
        let (workload, stream) = (&self.setup.data.workload, &self.replay.stream);
        let first = workload.records_in(self.entries);
        self.entries += workload.entries_per_round();
        let end = workload.records_in(self.entries);

        self.input.as_ref().inspect(|input| input.write(first..end));
        let (cpu_before, began) = (own_time(&self.process), Instant::now());
        self.input.as_ref().inspect(|input| input.commit());
        stream.polls.store(0, SeqCst);
        stream.released.store(self.entries, SeqCst);
        let mut waits = Vec::new();
        let note_wait = |number| waits.extend(stream.put_at(number).map(|at| at.elapsed()));
        self.checker.wait_for(end, note_wait);
        let (cpu, elapsed) = (own_time(&self.process) - cpu_before, began.elapsed());
        let polls = stream.polls.load(SeqCst) as f64 / workload.shards as f64;

        waits.sort();
        let wait = |share: usize| waits[waits.len() * share / 100].as_secs_f64() * 1000.0;
        self.rounds.push(Round {
            per_cpu_second: (end - first) as f64 / cpu.as_secs_f64(),
            per_second: (end - first) as f64 / elapsed.as_secs_f64(),
            polls_per_second: polls / elapsed.as_secs_f64(),
            wait_millis: (!waits.is_empty()).then(|| [50, 99].map(wait)),
        });
    }

    pub fn forget_rounds(&mut self) {
        self.rounds.clear();
    }

    pub fn finish(self) -> Row {
        let Self { contender, setup, job, process, checker, rounds, .. } = self;
        checker.finish();
        let peak_mib = process.peak_memory();
        drop(process);
        setup.kafka.delete_topics(&[&job.topic, &job.input]);
        Row { workload: setup.data.workload.name, contender, rounds, peak_mib }
    }
}

/// The CPU time without that of Java's compilers, which a long run would not have.
fn own_time(process: &Process) -> Duration {
    process.cpu_time() - process.cpu_time_of_threads(|name| name.contains(" CompilerThre"))
}
