//! Reading and editing offsets through the API.

use serde_json::{Value, json};
use shardgate_kinesis_fake::{STREAM, Shard};
use shardgate_test_rig::{Gate, Isolation, Rig, Worker};

use crate::rig;

fn call(rig: &Rig, worker: &Worker, method: &str, route: &str, body: &Value) -> (u16, Value) {
    worker.call(method, &format!("/connectors/{}/{route}", rig.name), body)
}

fn stop(rig: &Rig, worker: &Worker) {
    shardgate_test_rig::wait_until("the stop is taken", || {
        call(rig, worker, "PUT", "stop", &Value::Null).0 == 204
    });
}

fn alter(rig: &Rig, worker: &Worker, offsets: &[(usize, Value)]) -> (u16, String) {
    let item = |(shard, offset): &(usize, Value)| json!({ "partition": { "stream": STREAM, "shard": Shard::id(*shard) }, "offset": offset });
    let (code, body) = call(
        rig,
        worker,
        "PATCH",
        "offsets",
        &json!({ "offsets": offsets.iter().map(item).collect::<Value>() }),
    );
    (code, body["message"].as_str().unwrap().to_owned())
}

fn put(rig: &Rig, value: &str) -> Value {
    json!({ "sequence_number": rig.kinesis.stream(|stream| stream.put("key", value.as_bytes())) })
}

/// Resumes, and returns the topic's values once there are `count`.
fn resume(rig: &Rig, worker: &Worker, count: usize) -> String {
    call(rig, worker, "PUT", "resume", &Value::Null);
    rig.tail(Isolation::Committed).wait_for(count).iter().map(|message| &*message.value).collect()
}

#[test]
fn offsets_are_edited_only_while_stopped_and_never_against_the_order_of_shards() {
    let mut rig = rig(1).clustered();
    let (first, _) = (put(&rig, "a"), put(&rig, "b"));
    let child = rig.kinesis.stream(|stream| {
        stream.split(0);
        stream.shard_for("key")
    });
    let last = put(&rig, "c");
    let worker = rig.start();
    rig.tail(Isolation::Committed).wait_for(3);
    let identity = rig.kinesis.stream(|stream| stream.identity());
    let shown = |shard, offset: &Value| json!({ "partition": { "stream": identity, "shard": Shard::id(shard) }, "offset": offset });
    let all = json!({ "offsets": [shown(0, &json!({ "sequence_number": "SHARD_END" })), shown(child, &last)] });
    assert_eq!(call(&rig, &worker, "GET", "offsets", &Value::Null), (200, all.clone()));
    assert!(alter(&rig, &worker, &[(child, Value::Null)]).1.contains("STOPPED"));
    assert_eq!(call(&rig, &worker, "DELETE", "offsets", &Value::Null).0, 400);

    stop(&rig, &worker);
    for (offsets, cause) in [
        (vec![(0, first.clone())], "would break the order"),
        (vec![(0, Value::Null)], "would break the order"),
        (vec![(child, json!({ "sequence_number": "x" }))], "decimal `sequence_number`"),
        (vec![(child, json!({ "sequence_number": "SHARD_END" }))], "has no children"),
        (vec![(9, Value::Null)], "the source has no shardId-000000000009"),
        (vec![(child, Value::Null), (child, Value::Null)], "named twice"),
    ] {
        let (code, message) = alter(&rig, &worker, &offsets);
        assert!(code == 400 && message.contains(cause), "{message}");
    }
    assert_eq!(rig.generations().len(), 2);
    assert_eq!(call(&rig, &worker, "PATCH", "offsets", &all).0, 200);
    assert_eq!(alter(&rig, &worker, &[(0, first), (child, Value::Null)]).0, 200);
    assert_eq!(resume(&rig, &worker, 5), "abcbc");
}

#[test]
fn a_pipeline_that_never_ran_can_be_given_its_offsets() {
    let mut rig = rig(1).clustered();
    rig.pipeline["state"] = json!("stopped");
    rig.source(json!({ "start": "stored" }));
    put(&rig, "a");
    let child = rig.kinesis.stream(|stream| {
        stream.split(0);
        stream.shard_for("key")
    });
    let (done, _) = (put(&rig, "b"), put(&rig, "c"));
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "STOPPED", 0);
    assert!(alter(&rig, &worker, &[(child, done.clone())]).1.contains("would break the order"));
    assert_eq!(
        alter(&rig, &worker, &[(0, json!({ "sequence_number": "SHARD_END" })), (child, done)]).0,
        200
    );
    assert_eq!(resume(&rig, &worker, 1), "c");
}

#[test]
fn a_reset_forgets_positions_state_and_the_pinned_start() {
    let mut rig = rig(1).clustered();
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": "$text", "ttl": "1h" }]);
    rig.source(json!({ "start": "latest" }));
    put(&rig, "a");
    rig.kinesis.stream(|stream| stream.backdate(60_000));
    let worker = rig.start();
    put(&rig, "b");
    assert_eq!(rig.tail(Isolation::Committed).wait_for(1)[0].value, "b");
    stop(&rig, &worker);
    assert_eq!(call(&rig, &worker, "DELETE", "offsets", &Value::Null).0, 200);
    assert_eq!(call(&rig, &worker, "GET", "offsets", &Value::Null).1, json!({ "offsets": [] }));
    worker.stop();

    rig.source(json!({ "start": "trim_horizon" }));
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "STOPPED", 0);
    assert_eq!(resume(&rig, &worker, 3), "bab");
}

#[test]
fn a_worker_that_has_not_heard_of_the_stop_cannot_overwrite_an_edit() {
    let mut rig = rig(1).clustered();
    let (_, skipped) = (put(&rig, "a"), put(&rig, "b"));
    rig.close_gate(Gate::HoldRecords);
    let zombie = rig.start_gated();
    zombie.wait_for_log("is held");
    zombie.process.freeze();
    rig.open_gate(Gate::HoldRecords);

    let worker = rig.start_gated();
    stop(&rig, &worker);
    assert_eq!(alter(&rig, &worker, &[(0, skipped)]).0, 200);
    zombie.process.thaw();
    zombie.wait_for_state(&rig.name, "STOPPED", 0);
    put(&rig, "c");
    assert_eq!(resume(&rig, &worker, 1), "c");
}
