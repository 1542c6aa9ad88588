//! How soon a restarted worker delivers a new record from a shard that was quiet for 20 hours.
//!
//! `SHARDGATE_BASELINE` may name another `shardgate` binary, which is then measured too.

use std::time::{Duration, Instant};

use jiff::{Timestamp, ToSpan};
use serde_json::json;
use shardgate_kinesis_fake::Call;
use shardgate_test_rig::{Isolation, Kafka, Rig, Service, wait_until};

use crate::{MODES, PROGRAM};

const QUIET_FOR: Duration = Duration::from_secs(20 * 3600);
const TARGET: Duration = Duration::from_secs(5);

pub fn run() {
    let baseline = std::env::var("SHARDGATE_BASELINE").ok();
    println!("from a worker's start until a new record is visible; the target is {TARGET:?}");
    println!("{:<12}{:<10}{:>8}{:>8}", "", "", "seconds", "pages");
    let programs = [("this build", Some(PROGRAM)), ("baseline", baseline.as_deref())];
    for (name, program) in programs.into_iter().filter_map(|(name, path)| Some((name, path?))) {
        for (mode, read) in MODES.into_iter().zip([Call::GetRecords, Call::Event]) {
            let (took, pages) = measure(program, mode, read);
            let verdict = if took <= TARGET { "" } else { "  over the target" };
            println!("{name:<12}{mode:<10}{:>8.1}{pages:>8}{verdict}", took.as_secs_f64());
        }
    }
}

fn measure(program: &str, mode: &str, read: Call) -> (Duration, usize) {
    let mut rig = Rig::new(program, self_managed(), 1);
    rig.source(json!({ "mode": mode }));
    rig.put(1);
    let began = Timestamp::now();

    // The first worker lives through the quiet time at an hour for each page.
    let usual_stride = rig.kinesis.stream(|stream| {
        stream.backdate(QUIET_FOR.as_millis() as u64);
        std::mem::replace(&mut stream.empty_time_per_page, Duration::from_secs(3600))
    });
    let worker = rig.start();
    rig.wait_for_all();
    wait_until("the quiet time is stored", || {
        let stored = rig.checkpoints(0).pop().unwrap().value;
        stored["read_through"].as_str().unwrap().parse::<Timestamp>().unwrap() > began - 1.minute()
    });
    worker.stop();
    rig.kinesis.stream(|stream| stream.empty_time_per_page = usual_stride);

    let mut tail = rig.tail(Isolation::Committed);
    tail.wait_for(1);
    rig.put(1);
    let (pages_before, start) = (rig.kinesis.calls(read, None), Instant::now());
    let worker = rig.start();
    tail.wait_for(2);
    let measured = (start.elapsed(), rig.kinesis.calls(read, None) - pages_before);
    rig.finish(worker);
    measured
}

/// An older build may need topic settings that a managed service refuses.
fn self_managed() -> Kafka {
    let mut kafka = Kafka::own(&[]);
    kafka.set_service(Service::SelfManaged);
    kafka.start();
    kafka
}
