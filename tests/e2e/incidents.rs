//! `offsets show`, `reset` and `skip`, and `tap`.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_kinesis_fake::{Call, Fault, Shard, aggregate};
use shardgate_test_rig::{Isolation, Rig, Running, Worker, wait_until};

use crate::{PROGRAM, rig};

fn put(rig: &Rig, value: &str) -> String {
    rig.kinesis.stream(|stream| stream.put("key", value.as_bytes()))
}

fn values(rig: &Rig, count: usize) -> String {
    rig.tail(Isolation::Committed).wait_for(count).iter().map(|message| &*message.value).collect()
}

/// A shell in which `shardgate` is the program under test.
pub(crate) fn shell(script: &str) -> Command {
    let mut command = Command::new("bash");
    let path = format!(
        "{}:{}",
        Path::new(PROGRAM).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    command.args(["-euo", "pipefail", "-c", script]).env("PATH", path);
    command
}

/// Waits for a task to fail, and returns the command in its status that follows `words`.
fn remedy(rig: &Rig, worker: &Worker, words: &str) -> Command {
    let mut trace = String::new();
    wait_until("the task has failed", || {
        let task = worker.status(&rig.name)["tasks"][0].clone();
        trace = task["trace"].as_str().unwrap_or_default().to_owned();
        task["state"] == "FAILED"
    });
    let mut command = shell(
        trace
            .lines()
            .find_map(|line| line.strip_prefix(words))
            .unwrap_or_else(|| panic!("{trace}")),
    );
    command.env("SHARDGATE_API", &worker.address);
    command
}

#[test]
fn show_draws_the_tree_with_positions_and_lag_and_creates_nothing() {
    let mut rig = rig(2);
    rig.tool("offsets show", &[]).expect(0, &["has no offsets"]);
    assert_eq!(rig.topics(), [""; 0]);
    rig.put_in(0, 0, 1);
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put_in(0, 2, 1);
    let worker = rig.start();
    rig.finish(worker);
    let next = rig.kinesis.stream(|stream| {
        let next = stream.put_in(1, "late", &b"late"[..]);
        stream.backdate(5_400_000);
        stream.merge(3, 1);
        next
    });

    let splits = rig.tool("offsets show", &["--json"]).json()["splits"].take();
    let states: Vec<_> = splits.as_array().unwrap().iter().map(|split| &split["state"]).collect();
    assert_eq!(states, ["ended", "reading", "reading", "reading", "waiting"]);
    assert!(
        splits[1]["next_record"] == next && splits[1]["lag_seconds"].as_u64() >= Some(5400),
        "{splits:#}"
    );
    assert!(
        splits[2]["position"]["sequence_number"].is_string() && splits[2]["lag_seconds"] == 0,
        "{splits:#}"
    );
    let parts = [
        "\n└ shardId-000000000002 ",
        "\n  └ shardId-000000000004  waiting",
        "1h 3",
        "caught up",
        "merged from",
    ];
    rig.tool("offsets show", &[]).expect(0, &parts);
}

#[test]
fn a_reset_waits_for_a_stop_and_starts_where_it_is_told() {
    let mut rig = rig(1).clustered();
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": "$text", "ttl": "24h" }]);
    put(&rig, "a");
    rig.kinesis.stream(|stream| stream.backdate(7_200_000));
    put(&rig, "b");
    let worker = rig.start();
    assert_eq!(values(&rig, 2), "ab");
    rig.tool("offsets reset", &["--to", "1h ago"]).expect(1, &["shardgate stop"]);
    rig.tool("offsets reset", &["--to", "lastest"]).expect(2, &["--to", "did you mean `latest`"]);
    let generations = rig.generations();
    rig.tool("offsets reset", &["--to", "1h ago", "--dry-run"])
        .expect(0, &["would delete", "state goes too"]);
    assert_eq!(rig.generations(), generations);

    let switch =
        |verb| worker.call("PUT", &format!("/connectors/{}/{verb}", rig.name), &Value::Null);
    switch("stop");
    rig.tool("offsets reset", &["--to", "1h ago"]).expect(0, &["deleted"]);
    switch("resume");
    assert_eq!(values(&rig, 3), "abb");
    assert!(!worker.log().contains("`start` was edited"));
    worker.kill();

    put(&rig, "c");
    rig.tool("offsets reset", &["--to", "latest"]).expect(0, &[]);
    put(&rig, "d");
    let _worker = rig.start();
    assert_eq!(values(&rig, 4), "abbd");
}

#[test]
fn the_command_in_a_failed_task_s_status_skips_its_record_and_no_other() {
    let mut rig = rig(1).clustered();
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": ".n" }]);
    let parts = [r#"{"n":1}"#, "\x1b[2Jpoison", r#"{"n":2}"#].map(|value| ("key", value));
    let number = rig.kinesis.stream(|stream| stream.put("key", aggregate(&parts)));
    put(&rig, r#"{"n":3}"#);
    let worker = rig.start();
    let mut skip = remedy(&rig, &worker, "Or drop the record: ");
    rig.tool("offsets skip", &["--dry-run"])
        .expect(0, &["would skip", &format!("{number}/1"), r"\u001b[2Jpoison"]);

    let printed = Running::start(&mut skip).finish().expect(0, &["skipped the record"]);
    assert!(!printed.stdout.contains('\x1b'));
    assert_eq!(values(&rig, 3), "123");
    worker.stop();
    put(&rig, r#"{"n":4}"#);
    rig.tool("offsets skip", &["--shard", &Shard::id(0), "--record", &format!("{number}/1")])
        .expect(1, &["nothing was skipped"]);
    let _worker = rig.start();
    assert_eq!(values(&rig, 4), "1234");
}

#[test]
fn a_pipeline_from_the_api_is_mended_by_the_commands_in_its_status() {
    let mut rig = rig(1).clustered();
    let config = rig.without_files();
    rig.kafka.create_topic(&rig.name, 1, &[("max.message.bytes", "2000")]);
    for value in ["a".into(), "x".repeat(9000), "y".repeat(3000)] {
        put(&rig, &value);
    }
    let worker = rig.start();
    wait_until("it is created", || {
        worker.call("PUT", &format!("/connectors/{}/config", rig.name), &config).0 == 201
    });
    Running::start(&mut remedy(&rig, &worker, "Or drop the record: ")).finish().expect(0, &["xxx"]);
    wait_until("it fails at the next", || {
        worker.status(&rig.name).to_string().contains("its 3003 bytes")
    });
    let mut restart = remedy(&rig, &worker, "Once the cause is fixed: ");
    rig.kafka.configure_topic(&rig.name, &[("max.message.bytes", "5000")]);
    Running::start(&mut restart).finish().expect(0, &[]);
    assert_eq!(values(&rig, 2), format!("a{}", "y".repeat(3000)));
}

#[test]
fn a_status_shows_the_error_of_a_task_that_retries_its_source() {
    let mut rig = rig(1);
    rig.kinesis.inject(
        Call::GetRecords,
        None,
        Fault::Exception("AccessDeniedException"),
        usize::MAX,
    );
    let worker = rig.start();
    wait_until("it is shown", || {
        let printed =
            Running::start(Command::new(PROGRAM).args(["status", "--api", &worker.address]))
                .finish();
        printed.stdout.contains("in the last minute: GetRecords failed")
    });
}

#[test]
fn tap_prints_records_before_or_after_the_transforms_and_changes_nothing() {
    let mut rig = rig(1);
    rig.source(json!({ "mode": "fan_out" }));
    rig.sink(json!({ "topic": format!("{}.{{stream}}", rig.name) }));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": ".n += 1" }]);
    put(&rig, r#"{"n":1}"#);
    put(&rig, "\x1b]0;title\x07\nsecond line");
    put(&rig, r#"{"n":3}"#);
    rig.kinesis.stream(|stream| {
        stream.backdate(60_000);
        stream.split(0)
    });
    put(&rig, r#"{"n":5}"#);
    rig.kinesis.stream(|stream| stream.backdate(60_000));

    let after = rig.tool("tap", &["--from", "trim_horizon", "--limit", "3"]).expect(0, &[]).stdout;
    let lines: Vec<_> = after.lines().collect();
    assert!(
        lines.len() == 3
            && lines[0].ends_with(&format!(r#"{}.orders  key=key  {{"n":2}}"#, rig.name)),
        "{after}"
    );
    assert!(
        lines[1].contains("REJECTED, WOULD STOP THE TASK (")
            && lines[1].ends_with(r"\u001b]0;title\u0007\nsecond line"),
        "{after}"
    );
    assert_eq!(
        rig.tool("tap", &["--from", "start", "--limit", "1", "--before", "--json"]).json()["value"],
        json!({ "n": 1 })
    );

    rig.kinesis.stream(|stream| stream.exists = false);
    rig.tool("tap", &[]).expect(1, &["Stream not found"]);
    rig.kinesis.stream(|stream| stream.exists = true);

    let live = rig.start_tool("tap", &["--limit", "1", "--json"]);
    wait_until("it has begun", || live.text("stderr").contains("waiting for new records"));
    put(&rig, r#"{"n":7}"#);
    assert_eq!(live.finish().json()["value"], json!({ "n": 8 }));
    assert_eq!((rig.topics(), rig.kinesis.calls(Call::RegisterStreamConsumer, None)), (vec![], 0));
}
