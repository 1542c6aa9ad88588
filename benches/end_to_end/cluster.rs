//! How long tasks take to start and to move, and what idle pipelines cost.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Rig, Worker, wait_until};

use crate::{PROGRAM, median, programs};

const ROUNDS: usize = 5;
const TASKS: usize = 4;

fn rig(shards: usize) -> Rig {
    let mut rig = Rig::new(PROGRAM, Kafka::shared(), shards);
    rig.shares_tasks = true;
    rig
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let [least, median, most] =
        [0, times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64());
    println!("{what:<48}{median:>8.2}{least:>8.2}{most:>8.2}");
}

/// The time from the start of a worker until its first record is visible.
fn start(rig: &mut Rig) -> (Worker, Duration) {
    let mut tail = rig.tail(Isolation::Committed);
    let before = tail.wait_for(rig.ledger.count()).len();
    rig.put(100);
    let started = Instant::now();
    let worker = rig.start();
    tail.wait_for(before + 1);
    let took = started.elapsed();
    rig.wait_for_all();
    (worker, took)
}

/// The time from `end` of a second worker until `stays` runs all tasks.
fn hand_over(rig: &mut Rig, stays: &Worker, end: fn(Worker)) -> Duration {
    let running = |worker: &Worker| {
        let page = worker.get("/metrics").1;
        page.lines()
            .filter(|line| {
                line.contains("_task_state") && line.contains("running") && line.ends_with(" 1")
            })
            .count()
    };
    let leaves = rig.start();
    wait_until("each has half", || [running(stays), running(&leaves)] == [TASKS / 2; 2]);
    rig.put(100);
    sleep(Duration::from_millis(fastrand::u64(1000..2000)));
    let started = Instant::now();
    end(leaves);
    wait_until("the tasks have moved", || running(stays) == TASKS);
    started.elapsed()
}

pub fn handover() {
    println!("{TASKS} tasks, default settings, {ROUNDS} rounds\n");
    println!("{:<48}{:>8}{:>8}{:>8}", "seconds", "median", "least", "most");
    let mut times: [Vec<_>; 4] = Default::default();
    // The first round warms the broker up.
    for round in 0..=ROUNDS {
        let mut rig = rig(TASKS);
        rig.pipeline["tasks"] = json!(TASKS);
        rig.kafka.create_topic(&rig.name, 4, &[]);
        let (worker, first) = start(&mut rig);
        worker.stop();
        let (worker, again) = start(&mut rig);
        let measured = [
            first,
            again,
            hand_over(&mut rig, &worker, Worker::stop),
            hand_over(&mut rig, &worker, Worker::kill),
        ];
        times.iter_mut().zip(measured).filter(|_| round > 0).for_each(|(all, time)| all.push(time));
        rig.finish(worker);
    }
    let names = [
        "first start until a record is visible",
        "later start until a record is visible",
        "SIGTERM until the tasks run elsewhere",
        "kill -9 until the tasks run elsewhere",
    ];
    names.into_iter().zip(times).for_each(|(name, times)| report(name, times));
}

/// `SHARDGATE_BASELINE` may name another build to measure beside this one.
pub fn many_pipelines() {
    const PIPELINES: usize = 100;
    /// An idle task commits once a minute.
    const SECONDS: usize = 60;
    println!(
        "{PIPELINES} idle pipelines with long logs, each with one task and one polled shard\n"
    );
    for (build, program) in programs() {
        let mut rig = Rig::new(&program, Kafka::shared(), 1);
        rig.shares_tasks = true;
        let pipelines = rig.copy_pipeline(PIPELINES);
        let worker = rig.start();
        worker.wait_until_ready();
        worker.stop();
        pipelines.iter().for_each(|pipeline| rig.lengthen_log(pipeline));
        let worker = rig.start();
        worker.wait_until_ready();

        sleep(Duration::from_secs(45));
        let before = worker.process.cpu_time();
        let counts = [(); SECONDS].map(|()| {
            sleep(Duration::from_secs(1));
            worker.process.threads_and_descriptors()
        });
        let share = (worker.process.cpu_time() - before).as_secs_f64() / SECONDS as f64 * 100.0;
        let (most, descriptors) = counts.into_iter().max().unwrap();
        println!(
            "{build}: {} threads, at most {most}; {descriptors} descriptors; {share:.1}% of a core; peak {:.0} MiB",
            median(counts.map(|(threads, _)| threads as f64)),
            worker.process.peak_memory()
        );
        worker.stop();
    }
}
