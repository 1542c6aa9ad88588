//! The `end` key of sources, and `run --until-done`.

use std::process::Command;
use std::time::Duration;

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Gate, Isolation, Kafka, Printed, Rig, Running, S3, wait_until};

use crate::local::append;
use crate::modes::{Mode, in_both_modes};
use crate::{PROGRAM, rig};

in_both_modes!(a_backfill_through_reshards_and_a_kill_delivers_exactly_the_records_before_its_end);

const UNTIL_DONE: &[&str] = &["--until-done", "--listen", "127.0.0.1:0"];
const HOUR: Duration = Duration::from_secs(3600);

fn until_done(rig: &Rig) -> Printed {
    rig.tool("run", UNTIL_DONE)
}

fn a_backfill_through_reshards_and_a_kill_delivers_exactly_the_records_before_its_end(mode: Mode) {
    let mut rig = mode.rig(2).clustered();
    rig.pipeline["tasks"] = json!(2);
    rig.source(json!({ "end": "now" }));
    rig.put(300);
    let [lower, upper] = rig.kinesis.stream(|stream| stream.split(0));
    rig.put(300);
    rig.put_aggregate(&["key-1", "key-1"]);
    rig.kinesis.stream(|stream| stream.backdate(1000));

    rig.close_gate(Gate::HoldRecords);
    let worker = rig.start_gated();
    rig.tail(Isolation::Uncommitted).wait_for(1);
    worker.kill();

    // The end was fixed before these records and this merge.
    let before_the_end = rig.ledger.clone();
    rig.put(100);
    rig.kinesis.stream(|stream| stream.merge(upper, 1));
    rig.put(100);
    for _ in 0..2 {
        until_done(&rig).expect(0, &[]);
        before_the_end.assert_matches(&rig.read(Isolation::Committed));
    }
    let has_ended = |shard| rig.checkpoints(shard).iter().any(|each| each.stage == "SHARD_END");
    assert_eq!([0, 1, lower, upper].map(has_ended), [true, false, false, false]);
    rig.tool("verify", &[]).expect(0, &["602 records"]);

    rig.source(json!({ "end": null }));
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_time_ends_a_backfill_and_a_later_time_extends_it() {
    let mut rig = rig(1).clustered();
    for (value, hours) in [("a", 7), ("b", 5), ("c", 3), ("d", 1)] {
        rig.kinesis.stream(|stream| stream.put_aged(0, "key", value.as_bytes(), HOUR * hours));
    }
    let values = |rig: &Rig| {
        rig.read(Isolation::Committed).into_iter().map(|each| each.value).collect::<String>()
    };
    rig.source(json!({ "start": "6h ago", "end": "7h ago" }));
    until_done(&rig).expect(2, &["end", "start"]);
    rig.source(json!({ "end": null }));
    until_done(&rig).expect(2, &["has no `end`"]);

    rig.source(json!({ "end": "4h ago" }));
    let tapped = |flags: &[&str]| rig.tool("tap", flags).expect(0, &[]).stdout.lines().count();
    assert_eq!(tapped(&["--json", "--from", "start"]), 1);
    assert_eq!(tapped(&["--json", "--from", "8h ago", "--to", "now"]), 4);
    until_done(&rig).expect(0, &[]);
    assert_eq!(values(&rig), "b");

    rig.source(json!({ "end": "2h ago" }));
    let worker = rig.start();
    wait_until("it has finished", || worker.status(&rig.name)["health"]["state"] == "finished");
    assert_eq!(values(&rig), "bc");
}

#[test]
fn open_batches_and_objects_are_committed_at_the_end() {
    let (mut rig, s3) = (rig(2), S3::start());
    rig.pipeline["sink"] = s3.sink("s3://lake/orders");
    rig.sink(json!({ "format": "raw" }));
    rig.pipeline["checkpoints"] = json!({ "brokers": rig.kafka.brokers });
    rig.pipeline["commit"] = json!({ "interval": "10m" });
    rig.pipeline["transforms"] =
        json!([{ "type": "batch", "format": "lines", "max_count": 1000, "max_wait": "1h" }]);
    rig.source(json!({ "end": "now" }));
    rig.put(100);
    until_done(&rig).expect(0, &[]);
    let text = s3.text();
    let lines = text.lines().filter(|line| !line.is_empty()).map(str::to_owned);
    rig.ledger.assert_values(&lines.collect::<Vec<_>>());
}

#[test]
fn a_topic_is_read_up_to_the_offsets_that_it_had_at_first() {
    let (mut rig, kafka) = (rig(1).clustered(), Kafka::shared());
    let topic = rig.read_from_kafka(&kafka, 64);
    rig.source(json!({ "end": "now" }));
    rig.produce(&kafka, &topic, 100);
    until_done(&rig).expect(0, &[]);
    let before_the_end = rig.ledger.clone();
    rig.produce(&kafka, &topic, 100);
    until_done(&rig).expect(0, &[]);
    before_the_end.assert_matches(&rig.read(Isolation::Committed));

    // A topic that is added later has no stored offsets, and ends at the stored time.
    let older = format!("{topic}.older");
    kafka.create_topic(&older, 1, &[]);
    kafka
        .send([BaseRecord::to(&older).key("old").payload(&rig.ledger.next("old")).timestamp(1000)]);
    kafka.produce(&older, "new", &rig.ledger.next("new"));
    rig.source(json!({ "topics": [topic, older] }));
    until_done(&rig).expect(0, &[]);
    assert_eq!(rig.read(Isolation::Committed).len(), 101);

    rig.source(json!({ "end": null }));
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn another_end_from_a_variable_needs_a_new_revision() {
    let mut rig = rig(1).clustered();
    rig.source(json!({ "end": "${END}" }));
    rig.put(10);
    for (end, revision, code, count) in [("1h ago", 1, 0, 0), ("now", 1, 1, 0), ("now", 2, 0, 10)] {
        rig.environment = vec![("END", end.into())];
        rig.pipeline["revision"] = json!(revision);
        until_done(&rig).expect(code, &["raise its `revision`"][..code as usize]);
        assert_eq!(rig.read(Isolation::Committed).len(), count);
    }
}

#[test]
fn a_file_is_read_up_to_the_size_that_it_had_at_first_and_a_failed_task_exits_1() {
    let mut rig = rig(1).clustered();
    let path = rig.read_from_file("1\n2\n");
    rig.source(json!({ "end": "now" }));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": ". + 1" }]);
    until_done(&rig).expect(0, &[]);
    append(&path, "3\nnot JSON\n");
    until_done(&rig).expect(0, &[]);
    assert_eq!(rig.read(Isolation::Committed).len(), 2);

    rig.source(json!({ "end": "2099-01-01T00:00:00Z" }));
    until_done(&rig).expect(1, &["task 0 of", "has failed"]);
    assert_eq!(rig.read(Isolation::Committed).len(), 3);
    rig.tool("verify", &[]).expect(3, &["has not reached its end"]);
}

#[test]
fn long_commands_show_a_progress_bar_on_a_terminal_only() {
    let mut rig = rig(1);
    rig.keep_dead_letters();
    rig.source(json!({ "end": "now" }));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": ".n" }]);
    rig.put(10);
    let file = rig.folder().join("pipeline.json");
    std::fs::write(&file, rig.pipeline.to_string()).unwrap();
    let worker_file = rig.folder().join("worker.json");
    std::fs::write(&worker_file, rig.worker_file.to_string()).unwrap();
    for (command, code, action) in [
        ("run --until-done --listen 127.0.0.1:0", 0, "copying ["),
        ("verify", 0, "verifying ["),
        ("dlq replay", 1, "replaying ["),
    ] {
        let line = format!("{PROGRAM} {command} pipeline.json --config worker.json");
        let mut script = Command::new("script");
        script.args(["-qec", &format!("stty cols 80 rows 24; {line}"), "/dev/null"]);
        let running = Running::start(script.env("TERM", "xterm").current_dir(rig.folder()));
        running.finish().expect(code, &[action, " left"]);
    }
    assert_eq!(rig.tool("verify", &[]).expect(0, &[]).stderr, "");
}
