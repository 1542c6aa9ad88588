//! From Kinesis through Avro into PostgreSQL and Parquet.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Postgres, Registry, Rig, S3, Worker};

use super::{note_schema, peer};
use crate::rig;

/// Past what a float can count.
const FIRST_ID: u64 = (1 << 62) + 1;
const ROUND: u64 = 400;
const ROUNDS: u64 = 6;

/// The round that brings it. The encoder is not killed in that one, so it meets the change with the old one cached.
const NEW_SCHEMA: u64 = 4;

fn schema(has_coupon: bool) -> Value {
    let fields = [
        json!({ "name": "id", "type": "long" }),
        json!({ "name": "total", "type": { "type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2 } }),
        json!({ "name": "at", "type": { "type": "long", "logicalType": "timestamp-micros" } }),
        json!({ "name": "day", "type": { "type": "int", "logicalType": "date" } }),
        json!({ "name": "token", "type": "bytes" }),
        json!({ "name": "coupon", "type": ["null", "string"], "default": null }),
    ];
    note_schema(&fields[..5 + usize::from(has_coupon)])
}

/// Only the later half have a coupon, and only every other of those.
fn coupon(index: u64) -> Option<String> {
    (index >= NEW_SCHEMA * ROUND && index % 2 == 1).then(|| format!("c{index}"))
}

fn put(rig: &Rig, round: u64) {
    for index in round * ROUND..(round + 1) * ROUND {
        let (id, more) =
            (FIRST_ID + index, coupon(index).map(|text| format!(r#","coupon":"{text}""#)));
        let value = format!(
            r#"{{"text":"é{index}","id":{id},"total":{id}0.05,"at":"2026-01-31T09:00:00.{index:05}1+01:00","day":"2026-01-31","token":"AP8="{}}}"#,
            more.unwrap_or_default()
        );
        rig.kinesis.stream(|stream| stream.put(&format!("key-{}", index % 50), value.as_bytes()));
    }
}

#[test]
fn records_reach_postgres_and_parquet_unchanged_through_crashes_and_a_new_schema() {
    let (registry, postgres, s3) = (Registry::start(), Postgres::started(), S3::start());
    postgres.query(
        "CREATE TABLE t (text text, id bigint, total numeric, at timestamptz, day date, token bytea, coupon text)",
    );
    let mut rigs = [rig(4), rig(1), rig(1)];
    let [encoding, table, lake] = &mut rigs;
    let subject = format!("{}-value", encoding.name);
    registry.register(&subject, &schema(false));
    encoding.kafka.create_topic(&encoding.name, 3, &[]);
    encoding.pipeline["transforms"] = json!([{ "type": "encode", "registry": registry.url }]);
    table.pipeline["sink"] = json!({ "type": "postgres", "url": postgres.url, "table": "t" });
    lake.pipeline["sink"] = s3.sink("s3://lake/out");
    lake.sink(json!({ "format": "parquet", "parquet": { "registry": registry.url }, "compression": "zstd", "roll": { "age": "200ms" } }));
    for rig in [table, lake] {
        rig.pipeline["source"] =
            json!({ "type": "kafka", "brokers": rig.kafka.brokers, "topics": [encoding.name] });
        rig.pipeline["transforms"] = json!([{ "type": "decode", "registry": registry.url }]);
        rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    }

    // Each worker is killed with records in hand, and the schema changes under all three.
    let mut workers: Vec<_> = rigs.iter_mut().map(Rig::start).collect();
    let mut tail = rigs[0].tail(Isolation::Uncommitted);
    for round in 0..ROUNDS {
        workers.iter().for_each(Worker::wait_until_ready);
        if round == NEW_SCHEMA {
            registry.register(&subject, &schema(true));
        }
        let (victim, seen) = (round as usize % 3, tail.poll().len());
        let read = workers[victim].metric("records_read_total") as usize;
        put(&rigs[0], round);
        match victim {
            0 => drop(tail.wait_for(seen + 1)),
            _ => workers[victim].wait_for_metric("records_read_total", read + 1),
        }
        workers.remove(victim).kill();
        workers.insert(victim, rigs[victim].start());
    }

    let all = || (0..ROUNDS * ROUND).map(|index| (index, FIRST_ID + index));
    let files = || {
        let save = |key: &String| {
            let path = rigs[2].folder().join(key.rsplit('/').next().unwrap());
            fs::write(&path, s3.get(key)).unwrap();
            path.into_os_string()
        };
        let arguments: Vec<_> =
            ["rows".into()].into_iter().chain(s3.visible().iter().map(save)).collect();
        let parse = |line: &String| serde_json::from_str(line).unwrap();
        peer(arguments).iter().map(parse).collect::<Vec<(String, Vec<Value>)>>()
    };
    postgres.wait_for("t", all().count());
    shardgate_test_rig::wait_until("all rows are in files", || {
        files().iter().map(|(_, rows)| rows.len()).sum::<usize>() >= all().count()
    });
    workers.into_iter().for_each(Worker::stop);

    let line = |(index, id)| {
        let coupon = coupon(index).unwrap_or("NULL".into());
        format!(
            "é{index}|{id}|{id}0.05|2026-01-31 08:00:00.{index:05}1+00|2026-01-31|\\x00ff|{coupon}"
        )
    };
    assert_eq!(postgres.query("SELECT * FROM t ORDER BY id"), all().map(line).collect::<Vec<_>>());

    let mut rows = BTreeMap::new();
    for (compression, found) in files() {
        assert_eq!(compression, "ZSTD");
        for mut row in found {
            row["coupon"] = row["coupon"].clone();
            assert_eq!(rows.insert(row["id"].as_u64().unwrap(), row), None);
        }
    }
    let row = |(index, id): (u64, u64)| {
        let at = format!("2026-01-31 08:00:00.{index:05}1+00:00");
        let row = json!({
            "text": format!("é{index}"), "id": id, "total": format!("{id}0.05"), "at": at,
            "day": "2026-01-31", "token": r"b'\x00\xff'", "coupon": coupon(index),
        });
        (id, row)
    };
    assert_eq!(rows, all().map(row).collect());
}

#[test]
fn parquet_without_a_schema_takes_the_record_s_types_or_infers_them() {
    let (s3, mut rig) = (S3::start(), rig(1));
    rig.pipeline["sink"] = s3.sink("s3://lake/out");
    rig.sink(json!({ "format": "parquet", "roll": { "age": "200ms" } }));
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    let put = |rig: &Rig, value: Value| {
        rig.kinesis.stream(|stream| stream.put("a", value.to_string().into_bytes()))
    };
    let plain = [json!({ "id": FIRST_ID, "to": { "tags": ["a"] } }), json!({ "id": "text" })];
    plain.iter().for_each(|value| drop(put(&rig, value.clone())));
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 2);
    worker.stop();

    rig.pipeline["transforms"] = json!([{ "type": "decode", "format": "connect_json" }]);
    let day =
        json!({ "field": "day", "type": "int32", "name": "org.apache.kafka.connect.data.Date" });
    put(&rig, json!({ "schema": { "type": "struct", "fields": [day] }, "payload": { "day": 1 } }));
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    worker.stop();

    let save = |key: &String| {
        let path = rig.folder().join(key.rsplit('/').next().unwrap());
        fs::write(&path, s3.get(key)).map(|()| path.into_os_string()).unwrap()
    };
    let files =
        peer(Vec::from_iter(["rows".into()].into_iter().chain(s3.visible().iter().map(save))));
    let rows: Vec<_> = files
        .iter()
        .flat_map(|line| serde_json::from_str::<(String, Vec<Value>)>(line).unwrap().1)
        .collect();
    assert_eq!(rows.len(), 3);
    for expected in plain.into_iter().chain([json!({ "day": "1970-01-02" })]) {
        assert!(rows.contains(&expected), "{rows:?}");
    }
}
