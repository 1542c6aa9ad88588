//! How many connections a worker opens to a broker while its pipelines start.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_test_rig::{Kafka, Rig, Service};

use crate::PROGRAM;

const PIPELINES: usize = 20;

/// `SHARDGATE_BASELINE` may name another build to measure beside this one.
pub fn run() {
    println!("{PIPELINES} pipelines, each with one task and one shard; default settings\n");
    println!("{:<28}{:>8}{:>16}{:>10}", "", "opened", "in one second", "seconds");
    let (mut kafka, proxy) = Kafka::behind_proxy();
    // An older build may need settings that a managed service refuses.
    kafka.set_service(Service::SelfManaged);
    let baseline = std::env::var("SHARDGATE_BASELINE").ok().map(|path| ("baseline", path));
    for (build, program) in baseline.into_iter().chain([("this build", PROGRAM.to_owned())]) {
        let mut rig = Rig::new(&program, kafka, 1);
        rig.shares_tasks = true;
        rig.sink(json!({ "brokers": proxy.address }));
        let pipelines = rig.copy_pipeline(PIPELINES);
        for start in ["first start", "restart", "long logs"] {
            if start == "long logs" {
                pipelines.iter().for_each(|pipeline| rig.lengthen_log(pipeline));
            }
            (1..=PIPELINES).for_each(|stream| rig.put_in(stream, 0, 1));
            let (before, started) = (proxy.connection_times().len(), Instant::now());
            let worker = rig.start();
            rig.wait_for_all();
            let seconds = started.elapsed().as_secs_f64();
            // Some clients connect to a coordinator only later.
            sleep(Duration::from_secs(3));
            let times = &proxy.connection_times()[before..];
            let within_a_second = |first: usize| {
                times[first..].partition_point(|time| *time - times[first] < Duration::from_secs(1))
            };
            let peak = (0..times.len()).map(within_a_second).max().unwrap_or(0);
            println!(
                "{:<28}{:>8}{peak:>16}{seconds:>10.1}",
                format!("{build}, {start}"),
                times.len()
            );
            rig.finish(worker);
        }
        kafka = rig.into_kafka();
    }
}
