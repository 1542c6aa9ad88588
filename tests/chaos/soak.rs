//! Worker 0 lives throughout, while shards, tasks and the other workers come and go.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use shardgate_test_rig::{Kafka, commits_in};

use crate::cluster::{COUNT, Cluster, PIPELINES, checkpoint_topic};
use crate::{Traffic, Verdict, load};

const ROUND: Duration = Duration::from_secs(60);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(600);

const MEASURES: [&str; 5] =
    ["resident MiB", "threads", "descriptors", "load `plain`, ms", "load `batches`, ms"];

/// The last third of the run may have this much more than the one before. The first warms up.
const MAX_GROWTH: [f64; 5] = [1.15, 1.1, 1.1, 1.5, 1.5];

pub fn watch(cluster: &mut Cluster, traffic: &Traffic, length: Duration) -> Verdict {
    age_checkpoints(cluster);
    wait_for_snapshots(cluster)?;
    let (began, mut samples) = (Instant::now(), Vec::new());
    println!("| minute | {} |", MEASURES.join(" | "));
    while began.elapsed() < length || samples.len() < 3 {
        let round = Instant::now();
        samples.push(measure(cluster, traffic)?);
        let row = samples[samples.len() - 1].map(|value| format!("{value:.0}"));
        println!("| {} | {} |", began.elapsed().as_secs() / 60, row.join(" | "));

        (1..COUNT).for_each(|number| cluster.start_worker(number));
        // Kafka keeps the tombstones of an ended shard's state for a day, so these must be fewer.
        if samples.len() % 4 == 0 {
            traffic.kinesis.stream_at(1, load::reshard);
        }
        while round.elapsed() < ROUND {
            let pipeline = fastrand::usize(..PIPELINES.len());
            traffic.kinesis.stream_at(0, load::reshard);
            sleep(Duration::from_secs(8));
            let restart = format!("/connectors/{}/restart?includeTasks=true", PIPELINES[pipeline]);
            cluster.workers[0].as_ref().unwrap().call("POST", &restart, &Value::Null);
            fastrand::choice(&cluster.to_brokers).unwrap()[0].cut();
            sleep(Duration::from_secs(4));
        }
    }

    let thirds: Vec<_> = samples.rchunks_exact(samples.len() / 3).take(3).collect();
    let mut verdict = Ok(());
    for (index, name) in MEASURES.iter().enumerate() {
        let median = |third: &&[[f64; 5]]| {
            let mut values: Vec<_> = third.iter().map(|sample| sample[index]).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        let medians: Vec<_> = thirds.iter().rev().map(median).collect();
        println!("{name}: the medians of each third are {medians:.0?}");
        if matches!(medians[..], [_, before, last] if last > before * MAX_GROWTH[index]) {
            verdict = Err(format!("this keeps growing: {name}"));
        }
    }
    verdict
}

/// Gives each checkpoint topic the commit markers that 16 tasks leave in a day.
fn age_checkpoints(cluster: &mut Cluster) {
    cluster.stop_workers();
    // Every replica must end in the same marker.
    sleep(Duration::from_secs(2));
    cluster.brokers.iter_mut().for_each(|broker| broker.process().kill());
    for broker in &cluster.brokers {
        for pipeline in PIPELINES {
            broker.append_markers(
                &checkpoint_topic(pipeline),
                commits_in(Duration::from_hours(24), 16),
            );
        }
    }
    cluster.brokers.iter_mut().for_each(Kafka::launch);
    cluster.wait_for_brokers();
    (0..COUNT).for_each(|number| cluster.start_worker(number));
}

/// The added markers are all after the last snapshot, so loads are slow until each topic has a new one.
fn wait_for_snapshots(cluster: &Cluster) -> Verdict {
    let began = Instant::now();
    for topic in PIPELINES.map(checkpoint_topic) {
        while cluster.count_in_logs(&format!(r#""stored a snapshot","topic":"{topic}""#)) == 0 {
            if began.elapsed() > SNAPSHOT_TIMEOUT {
                return Err(format!("no snapshot of `{topic}` was stored"));
            }
            sleep(Duration::from_secs(1));
        }
    }
    println!("both topics have a snapshot after {} s", began.elapsed().as_secs());
    Ok(())
}

/// With all tasks in worker 0, so that samples compare.
fn measure(cluster: &mut Cluster, traffic: &Traffic) -> Verdict<[f64; 5]> {
    cluster.workers[1].take().unwrap().kill();
    cluster.workers[2].take().unwrap().stop();
    let worker = cluster.workers[0].as_ref().unwrap();
    sleep(Duration::from_secs(1));
    traffic.catch_up()?;
    sleep(Duration::from_secs(3));
    let (memory, (threads, descriptors)) =
        (worker.process.memory(), worker.process.threads_and_descriptors());
    let [plain, batches] = PIPELINES.map(|name| {
        let began = Instant::now();
        let (code, text) = worker.get(&format!("/connectors/{name}/offsets"));
        assert_eq!(code, 200, "{text}");
        began.elapsed().as_secs_f64() * 1000.0
    });
    Ok([memory, threads as f64, descriptors as f64, plain, batches])
}
