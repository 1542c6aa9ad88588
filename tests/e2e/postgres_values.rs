//! A value is stored in PostgreSQL as what it means, or is rejected.

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Postgres, wait_until};

use crate::postgres::into_table;

/// A column's type, a field's JSON, and what the column then holds, or a part of the reason for rejecting it.
const CASES: &[(&str, &str, Result<&str, &str>)] = &[
    ("timestamptz", "1769850110", Err("bare number")),
    ("timestamptz", r#""1769850110""#, Err("bare number")),
    ("timestamptz", "1.76985011e9", Err("bare number")),
    ("timestamptz[]", "[1769850110]", Err("bare number")),
    ("timestamptz[]", r#""{1769850110}""#, Err("no JSON array")),
    ("time", "120000", Err("bare number")),
    ("date", "20260131", Err("bare number")),
    ("interval", "1500", Err("bare number")),
    ("interval", r#""90 seconds""#, Ok("00:01:30")),
    ("timestamptz", r#""2026-01-31 08:00:00""#, Ok("2026-01-31 08:00:00+00")),
    ("timestamptz", r#""2026-01-31T09:00:00.25+01:00""#, Ok("2026-01-31 08:00:00.25+00")),
    ("timestamptz", r#""20260131T080000Z""#, Ok("2026-01-31 08:00:00+00")),
    ("timestamptz", r#""Sat, 31 Jan 2026 08:00:00 GMT""#, Ok("2026-01-31 08:00:00+00")),
    ("timestamptz", r#""2026-01-31 09:00 Europe/Oslo""#, Ok("2026-01-31 08:00:00+00")),
    ("timestamptz", r#""-infinity""#, Ok("-infinity")),
    ("timestamptz", r#""2026-01-31 08:00 CST""#, Err("depends on the server")),
    ("timestamptz", r#""2026-01-31 09:00:00 GMT+01:00""#, Err("would reverse")),
    ("timestamptz", r#""now""#, Err("depends on the server")),
    ("timestamp", r#""2026-01-31T09:00:00+01:00""#, Ok("2026-01-31 08:00:00")),
    ("timestamp", r#""2026-01-31 03:00:00-05""#, Ok("2026-01-31 08:00:00")),
    ("timestamp", r#""2026-01-31T08:00:00Z""#, Ok("2026-01-31 08:00:00")),
    ("timestamp", r#""2026-01-31""#, Ok("2026-01-31 00:00:00")),
    ("timestamp", r#""31 Jan 2026 09:00 +0100""#, Err("would drop")),
    ("timestamp[]", r#"["2026-01-31T09:00:00+01:00"]"#, Ok(r#"{"2026-01-31 08:00:00"}"#)),
    ("date", r#""2026/01/02""#, Ok("2026-01-02")),
    ("date", r#""01/02/2026""#, Err("order depends")),
    ("date", r#""26-01-02""#, Err("order depends")),
    ("time", r#""08:30:00Z""#, Ok("08:30:00")),
    ("time", r#""08:30:00+01:00""#, Err("would drop")),
    ("timetz", r#""08:30""#, Ok("08:30:00+00")),
    ("text", r#""cut \ud83d""#, Ok("cut \u{fffd}")),
    ("text", r#""\ud83d\ude00""#, Ok("\u{1f600}")),
    ("jsonb", r#"["\uDE00"]"#, Ok("[\"\u{fffd}\"]")),
];

#[test]
fn edge_values_are_stored_alike_in_any_server_zone_in_both_modes_and_after_a_transform() {
    let mut postgres = Postgres::unstarted(&["timezone=America/New_York", "datestyle=ISO,DMY"]);
    postgres.start();
    let cases = || CASES.iter().enumerate();
    let columns: String = cases().map(|(id, (kind, ..))| format!(", c{id} {kind}")).collect();
    let lines: Vec<_> =
        cases().map(|(id, (_, json, _))| format!(r#"{{"id":{id},"c{id}":{json}}}"#)).collect();
    for (keys, transforms) in [
        (json!({}), json!([])),
        (
            json!({ "mode": "upsert", "key": ["id"] }),
            json!([{ "type": "jq", "value": ".id += 0" }]),
        ),
    ] {
        postgres.query(&format!(
            "DROP TABLE IF EXISTS t, letters; CREATE TABLE t (id int PRIMARY KEY{columns})"
        ));
        let mut rig = into_table(&postgres, &lines.iter().map(|line| &**line).collect::<Vec<_>>());
        rig.sink(keys);
        rig.pipeline["transforms"] = transforms;
        let _worker = rig.start();
        wait_until("all are written", || {
            postgres.count("t") + postgres.count("letters") == CASES.len()
        });
        let letters = postgres.query("SELECT convert_from(value, 'UTF8'), reason FROM letters");
        for (id, (kind, json, expected)) in cases() {
            let stored = postgres.query(&format!("SELECT c{id} FROM t WHERE id = {id}")).concat();
            let letter = letters.iter().find(|letter| letter.starts_with(&lines[id]));
            let is_right = match expected {
                Ok(value) => stored == *value,
                Err(reason) => letter.is_some_and(|letter| letter.contains(reason)),
            };
            assert!(is_right, "{json} into {kind}: stored as {stored:?}, rejected as {letter:?}");
        }
    }
}

#[test]
fn long_names_repeated_keys_and_fields_for_generated_columns_are_taken() {
    let (postgres, long) = (Postgres::started(), "n".repeat(68));
    postgres.query(&format!(
        "CREATE TABLE t (id int, {long} int, twice int GENERATED ALWAYS AS (id * 2) STORED)"
    ));
    let mut rig = into_table(&postgres, &[&format!(r#"{{"id":0,"{long}":5,"Twice":7,"id":1}}"#)]);
    let _worker = rig.start();
    wait_until("it is written", || postgres.count("t") + postgres.count("letters") == 1);
    assert_eq!(postgres.query("SELECT * FROM t"), ["1|5|2"]);
}

#[test]
fn a_tombstone_whose_key_cannot_name_its_row_is_rejected() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    postgres.query("CREATE TABLE t (id text PRIMARY KEY)");
    let mut rig = into_table(&postgres, &[]);
    let topic = rig.read_from_kafka(&kafka, 1);
    rig.sink(json!({ "mode": "upsert", "key": ["id"] }));
    let mut records = vec![BaseRecord::to(&topic).key("Struct{id=gone}")];
    for (key, row) in [
        ("u1", r#"{"id":"u1"}"#),
        ("user:u2", r#"{"id":"u2"}"#),
        (r#"{"id":"u3"}"#, r#"{"id":"u3"}"#),
    ] {
        records.extend([
            BaseRecord::to(&topic).key(key).payload(row),
            BaseRecord::to(&topic).key(key),
        ]);
    }
    // A tombstone may have a proper key, although the record before it had only a partition key.
    records.extend([
        BaseRecord::to(&topic).key("tenant").payload(r#"{"id":"u4"}"#),
        BaseRecord::to(&topic).key(r#"{"id":"u4"}"#),
    ]);
    kafka.send(records);
    let worker = rig.start();
    wait_until("all are written", || {
        worker.metric("records_committed_total") + worker.metric("dead_letters_total") == 9.0
    });
    assert_eq!(postgres.query("SELECT id FROM t"), ["u2"]);
    let rejected = postgres.query(
        "SELECT convert_from(key, 'UTF8') FROM letters WHERE reason LIKE '%which row%' ORDER BY id",
    );
    assert_eq!(rejected, ["Struct{id=gone}", "user:u2"]);
}

#[test]
fn the_targets_of_timestamp_converter_fill_time_columns_and_number_columns_also_in_a_replay() {
    let postgres = Postgres::started();
    postgres.query("CREATE TABLE t (renamed timestamptz, day date, clock time, millis bigint, card text CONSTRAINT no_card CHECK (card IS NULL))");
    let times =
        r#""at":1769846400500,"day":1769846400500,"clock":1769846400500,"millis":1769846400500"#;
    let mut rig =
        into_table(&postgres, &[&format!("{{{times}}}"), &format!(r#"{{{times},"card":"1"}}"#)]);
    let convert = |field, target| json!({ "type": "TimestampConverter", "field": field, "target_type": target });
    rig.pipeline["transforms"] = json!([
        convert("at", "Timestamp"), convert("day", "Date"), convert("clock", "Time"), convert("millis", "Timestamp"),
        { "type": "replace_field", "renames": "at:renamed" },
        { "type": "mask_field", "fields": "card" },
    ]);
    let _worker = rig.start();
    postgres.wait_for("letters", 1);
    postgres.query("ALTER TABLE t DROP CONSTRAINT no_card");
    rig.tool("dlq replay", &[]).expect(0, &[]);
    let row = "2026-01-31 08:00:00.5+00|2026-01-31|08:00:00.5|1769846400500";
    assert_eq!(postgres.query("SELECT renamed, day, clock, millis FROM t"), [row; 2]);
}
