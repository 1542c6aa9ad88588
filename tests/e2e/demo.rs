//! `shardgate demo` on a real broker.

use std::process::Command;

use shardgate_kinesis_fake::{FakeKinesis, STREAM};
use shardgate_test_rig::{Kafka, KinesisLocal, Running, block_on, kinesis_client, wait_until};
use tempfile::TempDir;

use crate::PROGRAM;

const SUCCESS: &str = "OK: all 25000 orders arrived exactly once, in order per key.";

fn demo(flags: &[&str]) -> Running {
    Running::start(Command::new(PROGRAM).arg("demo").args(flags))
}

/// Asserts that the demo has named topics, and that none of them is left.
#[track_caller]
fn assert_topics_are_deleted(stdout: &str) {
    let lists = stdout.lines().filter_map(|line| Some(line.split_once(": the topics ")?.1));
    let named: Vec<_> = lists.flat_map(|list| list.split(", ")).collect();
    assert!(!named.is_empty(), "{stdout}");
    wait_until("the topics are gone", || {
        !Kafka::shared().topics().iter().any(|topic| named.contains(&&**topic))
    });
}

#[test]
fn the_demo_crashes_its_worker_in_a_transaction_and_still_matches() {
    let printed = demo(&["--brokers", &Kafka::shared().brokers]).finish();
    let printed = printed.expect(0, &["kill -9", SUCCESS]);
    assert!(printed.stderr.is_empty() && !printed.stdout.contains("mock"), "{printed:?}");
}

#[test]
fn on_own_services_it_asks_first_runs_both_modes_and_deletes_what_it_created() {
    let (kinesis, folder) = (FakeKinesis::start(1).unwrap(), TempDir::new().unwrap());
    let file = folder.path().join("worker.yaml");
    std::fs::write(&file, format!("kafka: {{ brokers: '{}' }}", Kafka::shared().brokers)).unwrap();
    let flags = ["--kinesis", &kinesis.endpoint(), "--config", file.to_str().unwrap(), "--yes"];
    demo(&flags[..4]).finish().expect(1, &["the stream ", "nothing was created", "--yes"]);

    let interrupted = demo(&flags);
    wait_until("orders flow", || interrupted.text("stdout").contains("wrote orders"));
    assert_eq!(kinesis.stream_names().len(), 2);
    interrupted.process.interrupt();
    assert_topics_are_deleted(&interrupted.finish().expect(1, &["Deleted the stream"]).stdout);
    assert_eq!(kinesis.stream_names(), [STREAM]);

    let running = demo(&flags);
    wait_until("the first mode is done", || running.text("stdout").contains("== fan_out"));
    let stdout = running.finish().expect(0, &[]).stdout;
    assert_eq!(stdout.matches(SUCCESS).count(), 2, "{stdout}");
    assert_topics_are_deleted(&stdout);
    assert_eq!(kinesis.stream_names(), [STREAM]);
}

/// kinesis-local's subscriptions never report the end of a shard, so this test polls.
#[test]
fn on_own_services_that_we_did_not_write_it_matches_too() {
    let (kinesis, brokers) = (KinesisLocal::start(), Kafka::shared().brokers);
    let flags = ["--kinesis", &kinesis.endpoint, "--brokers", &brokers, "--mode=polling", "--yes"];
    let mut running = demo(&flags);
    // This emulator takes minutes to store the records. The demo has a timeout for each of its steps.
    while !running.process.has_exited() {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    running.finish().expect(0, &[SUCCESS]);
    wait_until("the stream is gone", || {
        let listed = block_on(kinesis_client(&kinesis.endpoint).list_streams().send());
        listed.unwrap().stream_names.is_empty()
    });
}
