//! From a KCL application and back: `offsets import` and `export`.

use std::fs;

use serde_json::{Value, json};
use shardgate_kinesis_fake::{ACCOUNT, STREAM, Shard, aggregate};
use shardgate_test_rig::{Isolation, Printed, Rig};

use crate::rig;

pub(crate) fn lease(shard: usize, checkpoint: &str, part: u32) -> Value {
    json!({
        "leaseKey": { "S": Shard::id(shard) },
        "leaseOwner": { "S": "app-1" },
        "leaseCounter": { "N": "17" },
        "checkpoint": { "S": checkpoint },
        "checkpointSubSequenceNumber": { "N": part.to_string() },
        "ownerSwitchesSinceCheckpoint": { "N": "0" },
    })
}

/// The same lease in a multi-stream table.
fn of_stream(name: &str, mut lease: Value) -> Value {
    let stream = format!("{ACCOUNT}:{name}:1");
    lease["shardId"] = lease["leaseKey"].clone();
    lease["leaseKey"]["S"] = json!(format!("{stream}:{}", lease["shardId"]["S"].as_str().unwrap()));
    lease["streamName"] = json!({ "S": stream });
    lease
}

pub(crate) fn scan(items: &[Value]) -> String {
    format!(
        "{:#}",
        json!({ "Items": items, "Count": items.len(), "ScannedCount": items.len(), "ConsumedCapacity": null })
    )
}

fn import(rig: &Rig, file: impl AsRef<[u8]>, flags: &[&str]) -> Printed {
    let path = rig.folder().join("leases.json");
    fs::write(&path, file).unwrap();
    rig.tool("offsets import", &[&["--from", path.to_str().unwrap()], flags].concat())
}

/// Puts a record that the application has dealt with, and returns its sequence number.
fn put_done(rig: &Rig, stream: usize, shard: usize) -> String {
    rig.kinesis.stream_at(stream, |stream| stream.put_in(shard, "done", &b"done"[..]))
}

/// Shard 0 was split into 2 and 3, and its lease is gone. Shard 1 was split into 4 and 5, which have
/// none yet. Shard 3 has ended, and its children 6 and 7 are due.
fn half_read() -> (Rig, Vec<Value>) {
    let mut rig = rig(2);
    rig.source(json!({ "start": "stored" }));
    put_done(&rig, 0, 0);
    let in_one = put_done(&rig, 0, 1);
    rig.put_in(0, 1, 3);
    rig.kinesis.stream(|stream| [stream.split(0), stream.split(1)]);
    let rest = [(); 2].map(|()| rig.ledger.next("inner"));
    let parts = [("inner", "done"), ("inner", "done"), ("inner", &rest[0]), ("inner", &rest[1])];
    let in_two = rig.kinesis.stream(|stream| stream.put_in(2, "a", aggregate(&parts)));
    put_done(&rig, 0, 3);
    rig.kinesis.stream(|stream| stream.split(3));
    [2, 4, 5, 6, 7].into_iter().for_each(|shard| rig.put_in(0, shard, 2));
    (
        rig,
        vec![
            lease(1, &in_one, 0),
            lease(2, &in_two, 1),
            lease(3, "SHARD_END", 0),
            lease(6, "TRIM_HORIZON", 0),
        ],
    )
}

#[test]
fn after_an_import_exactly_what_the_application_had_not_read_is_delivered() {
    let (mut rig, leases) = half_read();
    import(&rig, scan(&leases), &["--dry-run"]).expect(
        0,
        &[
            "would import",
            "shardId-000000000000  has ended",
            "shardId-000000000007  from its start",
        ],
    );
    assert_eq!(rig.topics(), [""; 0]);

    // As PowerShell saves it.
    let text = format!("\u{feff}{}", scan(&leases).replace('\n', "\r\n"));
    let saved: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    import(&rig, saved, &["--format", "kcl"])
        .expect(0, &["imported", "`out_of_range: drop_aggregate`"]);
    let worker = rig.start();
    rig.finish(worker);
    import(&rig, scan(&leases), &[]).expect(2, &["already has an offset"]);
}

#[test]
fn an_export_has_the_leases_from_which_an_application_or_another_pipeline_goes_on() {
    let (mut rig, leases) = half_read();
    import(&rig, scan(&leases), &[]).expect(0, &[]);
    let last =
        rig.kinesis.stream(|stream| stream.put_in(7, "last", rig.ledger.next("last").into_bytes()));
    let worker = rig.start();
    rig.finish(worker);

    let table = rig.tool("offsets export", &[]).json();
    let items = table["Items"].as_array().unwrap();
    let checkpoint = |shard: usize| {
        (
            items[shard]["checkpoint"]["S"].as_str().unwrap(),
            items[shard]["checkpointSubSequenceNumber"]["N"].as_str().unwrap(),
        )
    };
    assert_eq!(
        [0, 1, 3, 7].map(checkpoint),
        [("SHARD_END", "0"), ("SHARD_END", "0"), ("SHARD_END", "0"), (&*last, "4294967295")]
    );
    assert_eq!(
        (&items[7]["leaseKey"]["S"], &items[7]["parentShardId"]["SS"]),
        (&json!(Shard::id(7)), &json!([Shard::id(3)]))
    );

    assert!(items.iter().all(|item| item["entityType"]["S"] == "LEASE"), "{table}");

    for flags in [&[][..], &["--epoch", "1"], &["--format", "json"]] {
        let file = rig.tool("offsets export", flags).expect(0, &[]).stdout;
        rig.pipeline["name"] = json!(format!("{}-{}", rig.name, flags.concat()));
        rig.put(20);
        import(&rig, file, &[]).expect(0, &[]);
        let worker = rig.start();
        rig.finish(worker);
    }
}

#[test]
fn a_multi_stream_table_and_the_start_sentinels_are_imported() {
    let mut rig = rig(2);
    let other = rig.kinesis.add_stream(ACCOUNT, "other", 2);
    rig.source(json!({ "stream": null, "streams": [STREAM, "other"], "start": "stored", "out_of_range": "keep" }));
    for (stream, shard) in [(0, 0), (0, 1), (other, 0)] {
        put_done(&rig, stream, shard);
    }
    rig.put_in(other, 1, 2);
    [0, other]
        .into_iter()
        .for_each(|stream| rig.kinesis.stream_at(stream, |stream| stream.backdate(7_200_000)));
    let child = rig.kinesis.stream(|stream| stream.split(1)[0]);
    for (stream, shard) in [(0, 0), (0, child), (other, 0)] {
        rig.put_in(stream, shard, 2);
    }
    let table = scan(&[
        of_stream(STREAM, lease(0, "AT_TIMESTAMP", 0)),
        of_stream(STREAM, lease(1, "AT_TIMESTAMP", 0)),
        of_stream("other", lease(0, "LATEST", 0)),
        of_stream("other", lease(1, "TRIM_HORIZON", 0)),
        json!({ "leaseKey": { "S": "Leader" }, "entityType": { "S": "LEADER" } }),
    ]);
    import(&rig, &table, &[]).expect(2, &["--start-time"]);
    assert_eq!(import(&rig, &table, &["--start-time", "1h ago"]).expect(0, &[]).stderr, "");
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_table_at_a_timestamp_needs_no_lease_for_the_shards_that_had_closed_by_then() {
    let mut rig = rig(1);
    rig.source(json!({ "start": "stored" }));
    put_done(&rig, 0, 0);
    let [closed, open] = rig.kinesis.stream(|stream| stream.split(0));
    put_done(&rig, 0, closed);
    put_done(&rig, 0, open);
    let [left, right] = rig.kinesis.stream(|stream| stream.split(closed));
    rig.kinesis.stream(|stream| stream.backdate(7_200_000));
    [open, left, right].into_iter().for_each(|shard| rig.put_in(0, shard, 2));

    let leases = [open, left, right].map(|shard| lease(shard, "AT_TIMESTAMP", 0));
    let flags = ["--start-time", "1h ago"];
    import(&rig, scan(&leases[..2]), &flags)
        .expect(2, &[&format!("{} has no lease", Shard::id(right))]);
    import(&rig, scan(&leases), &flags).expect(0, &[&format!("{}  has ended", Shard::id(closed))]);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_wrong_table_is_refused_whole_with_the_reason() {
    let (rig, good) = half_read();
    let other = rig.kinesis.add_stream(ACCOUNT, "other", 2);
    let (foreign, in_four) = (put_done(&rig, other, 0), put_done(&rig, 0, 4));
    let with = |more: Value| scan(&[&good[..], &[more]].concat());
    let mut narrow = lease(4, "TRIM_HORIZON", 0);
    narrow["startingHashKey"] = json!({ "S": "7" });
    for (file, reason) in [
        (with(lease(7, &foreign, 0)), "not from this shard of this stream"),
        (with(narrow), "another stream's"),
        (with(of_stream("other", lease(0, "TRIM_HORIZON", 0))), "the stream \"other\""),
        (with(lease(9, "TRIM_HORIZON", 0)), "there is no shard \"shardId-000000000009\""),
        (with(lease(9, "SHARD_END", 0)), "there is no shard"),
        (with(lease(4, &in_four, 0)), "before its parent shardId-000000000001 has ended"),
        (with(lease(7, "SHARD_END", 0)), "has no children"),
        (with(lease(7, "\x1b[2J", 0)), "neither a sequence number nor a sentinel"),
        (with(good[0].clone()), "two leases"),
        (scan(&good[1..]), "shardId-000000000001 has no lease"),
        (json!({ "Items": good, "NextToken": "more" }).to_string(), "only a page"),
        (scan(&[&good[1..], &[lease(4, "TRIM_HORIZON", 0), lease(5, "TRIM_HORIZON", 0)]].concat()), "no descendant has begun"),
        (scan(&[]), "no lease"),
        (json!({ "offsets": [{ "partition": { "stream": STREAM, "shard": Shard::id(0) }, "offset": null }] }).to_string(), "leaves out shardId-000000000001"),
        ("ITEMS\tshardId-0".into(), "--output json"),
    ] {
        import(&rig, file, &[]).expect(2, &[reason]);
    }
    assert_eq!(rig.topics(), [""; 0]);
}

#[test]
fn the_offsets_of_a_kafka_connect_sink_are_imported() {
    let mut rig = rig(1);
    let topic = rig.read_from_kafka(&shardgate_test_rig::Kafka::shared(), 1);
    ["a", "b", "c"].into_iter().for_each(|value| rig.kafka.produce(&topic, "key", value));
    rig.source(json!({ "start": "stored" }));
    let offset = json!({ "partition": { "kafka_topic": topic, "kafka_partition": 0 }, "offset": { "kafka_offset": 2 } });
    import(&rig, json!({ "offsets": [offset] }).to_string(), &[]).expect(0, &[]);
    assert_eq!(
        rig.tool("offsets show", &["--json"]).json()["splits"][0]["next_record"].as_str().unwrap()
            [..2],
        *"2@"
    );
    let _worker = rig.start();
    assert_eq!(rig.tail(Isolation::Committed).wait_for(1)[0].value, "c");
}
