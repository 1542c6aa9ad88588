//! The `postgres` sink as a replica: templates, new and changing tables, and batched upserts.

use std::collections::BTreeMap;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{Kafka, Postgres, Rig, wait_until};

use crate::local::append;
use crate::postgres::into_table;

pub const COLUMNS: &str = "SELECT attname || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute \
                       WHERE attrelid = 't'::regclass AND attnum > 0 ORDER BY attnum";

/// Reads a topic of this many partitions through `debezium`, and upserts into `t`.
pub fn replica(postgres: &Postgres, partitions: i32) -> (Rig, String) {
    let mut rig = into_table(postgres, &[]);
    let topic = rig.read_from_kafka(&Kafka::shared(), partitions);
    rig.pipeline["transforms"] = json!([{ "type": "debezium" }]);
    rig.sink(json!({ "mode": "upsert" }));
    (rig, topic)
}

pub fn event(operation: &str, after: Value) -> String {
    json!({ "op": operation, "source": {}, "after": after }).to_string()
}

/// JsonConverter's envelope for a row with an `id` and a field `n` of this type.
pub fn typed(kind: &Value, id: u32, n: Value) -> String {
    let mut field = kind.clone();
    (field["field"], field["optional"]) = (json!("n"), json!(true));
    let schema = json!({ "type": "struct", "fields": [{ "field": "id", "type": "int32" }, field] });
    json!({ "schema": schema, "payload": { "id": id, "n": n } }).to_string()
}

#[test]
fn plain_json_creates_a_table_and_then_adds_and_widens_its_columns() {
    let postgres = Postgres::started();
    let mut rig =
        into_table(&postgres, &[r#"{"id":1,"price":10,"later":null,"tags":["a"],"paid":true}"#]);
    rig.sink(json!({ "create_table": true, "evolve": true }));
    let _worker = rig.start();
    postgres.wait_for("t", 1);
    assert_eq!(
        postgres.query(COLUMNS),
        ["id bigint", "price bigint", "tags jsonb", "paid boolean"]
    );

    let hostile = r#"x\" int); DROP TABLE t; --$$'\\{statements}"#;
    let many: BTreeMap<_, _> = (0..1000).map(|index| (format!("c{index}"), 1)).collect();
    let lines = [
        format!(r#"{{"id":2,"price":0.10000000000000000001,"later":"2026-01-31","{hostile}":1}}"#),
        r#"{"id":"three"}"#.into(),
        r#"{"id":4,"xmin":1}"#.into(),
        json!(many).to_string(),
        r#"{"id":5}"#.into(),
    ];
    append(&rig.folder().join("in.jsonl"), &(lines.join("\n") + "\n"));
    postgres.wait_for("t", 3);
    assert_eq!(
        postgres.query("SELECT id, price, later FROM t ORDER BY id"),
        ["1|10|NULL", "2|0.10000000000000000001|2026-01-31", "5|NULL|NULL"]
    );
    let columns = postgres.query(COLUMNS);
    assert_eq!((columns.len(), &*columns[1], &*columns[4]), (1000, "price numeric", "later text"));
    assert!(columns[5].starts_with("x\" int); DROP"), "{}", columns[5]);
    let reasons = postgres.query("SELECT reason FROM letters ORDER BY id");
    for (reason, part) in reasons.iter().zip(["its bigint column", "\"xmin\"", "1000 columns"]) {
        assert!(reason.contains(part) && reasons.len() == 3, "{reasons:?}");
    }
}

#[test]
fn a_declared_type_widens_its_column_and_one_that_would_lose_data_stops_the_task() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    let (mut rig, topic) = replica(&postgres, 1);
    rig.sink(json!({ "create_table": true, "evolve": true, "key": ["id"] }));
    let worker = rig.start();
    let decimal = json!({ "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": { "scale": "2", "connect.decimal.precision": "4" } });
    let steps = [
        (json!({ "type": "int16" }), json!(null), "smallint"),
        (json!({ "type": "int64" }), json!(1_u64 << 40), "bigint"),
        (json!({ "type": "int32" }), json!(3), "bigint"),
        (decimal, json!("AJY="), "numeric(21,2)"),
    ];
    for (id, (kind, value, expected)) in (1..).zip(steps) {
        kafka.produce(&topic, &id.to_string(), &typed(&kind, id, value));
        postgres.wait_for("t", id as usize);
        assert_eq!(postgres.query(COLUMNS)[1], format!("n {expected}"));
    }
    kafka.produce(&topic, "5", &typed(&json!({ "type": "string" }), 5, json!("five")));
    let error = worker.wait_for_failure();
    assert!(error.contains(r#"the column "n" has the type numeric(21,2)"#), "{error}");
    drop(worker);

    postgres.query("ALTER TABLE t ALTER n TYPE text");
    let _worker = rig.start();
    postgres.wait_for("t", 5);
    assert_eq!(
        postgres.query("SELECT n FROM t ORDER BY id"),
        ["NULL", "1099511627776.00", "3.00", "1.50", "five"]
    );
}

#[test]
fn a_template_writes_each_topic_to_its_table_and_to_no_other() {
    let postgres = Postgres::started();
    let topics = [
        "a",
        "B; DROP TABLE a",
        "a",
        "pg_class",
        "shardgate_epochs",
        "letters",
        &"x".repeat(64),
        "other.a",
    ];
    let lines = topics.map(|topic| json!({ "to": topic }).to_string());
    let mut rig = into_table(&postgres, &lines.each_ref().map(|line| &**line));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "topic": ".to" }]);
    rig.sink(json!({ "table": "{topic}", "create_table": true }));
    let worker = rig.start();
    postgres.wait_for("letters", 3);
    worker.wait_for_metric("records_committed_total", 5);
    let counts = ["a", "\"B; DROP TABLE a\"", "public.pg_class", "\"other.a\""]
        .map(|table| postgres.count(table));
    assert_eq!(counts, [2, 1, 1, 1]);

    postgres.query("DO $$ BEGIN FOR n IN 1..993 LOOP EXECUTE format('CREATE TABLE t%s ()', n); END LOOP; END $$");
    append(&rig.folder().join("in.jsonl"), "{\"to\":\"one too many\"}\n");
    postgres.wait_for("letters WHERE reason LIKE '%a schema that has 1000%'", 1);
}

#[test]
fn a_placeholder_leaves_its_column_alone_also_after_transforms_and_in_a_replay() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    postgres.query("CREATE TABLE t (id int PRIMARY KEY, n int CONSTRAINT small CHECK (n < 9), doc text NOT NULL, card text)");
    let (mut rig, topic) = replica(&postgres, 1);
    rig.pipeline["transforms"] = json!([
        { "type": "debezium" }, { "type": "jq", "value": "{id, n, text: .body, card}" },
        { "type": "replace_field", "renames": "text:doc" }, { "type": "mask_field", "fields": "card" },
    ]);
    let unchanged = "__debezium_unavailable_value";
    for (id, n, body) in
        [(1, 1, "long"), (1, 2, unchanged), (2, 1, "wide"), (2, 9, unchanged), (3, 1, unchanged)]
    {
        kafka.produce(
            &topic,
            &json!({ "id": id }).to_string(),
            &event("u", json!({ "id": id, "n": n, "body": body })),
        );
    }
    let _worker = rig.start();
    postgres.wait_for("letters", 2);
    assert_eq!(postgres.query("SELECT id, n, doc FROM t ORDER BY id"), ["1|2|long", "2|1|wide"]);
    assert_eq!(postgres.count("letters WHERE reason LIKE '%REPLICA IDENTITY FULL%'"), 1);

    postgres.query("ALTER TABLE t DROP CONSTRAINT small");
    rig.tool("dlq replay", &["--reason", "small"]).expect(0, &[]);
    assert_eq!(postgres.query("SELECT id, n, doc FROM t ORDER BY id"), ["1|2|long", "2|9|wide"]);
}

#[test]
fn a_truncation_empties_the_table_and_supersedes_earlier_dead_letters() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    postgres.query("CREATE TABLE t (id int PRIMARY KEY CONSTRAINT small CHECK (id < 9))");
    let (mut rig, topic) = replica(&postgres, 1);
    for (operation, id) in [("c", 1), ("c", 9), ("t", 0), ("c", 2), ("c", 10)] {
        kafka.produce(
            &topic,
            &json!({ "id": id }).to_string(),
            &event(operation, json!({ "id": id })),
        );
    }
    let _worker = rig.start();
    postgres.wait_for("letters", 2);
    postgres.query("ALTER TABLE t DROP CONSTRAINT small");
    rig.tool("dlq replay", &[]).expect(0, &[]);
    assert_eq!(postgres.query("SELECT id FROM t ORDER BY id"), ["2", "10"]);
}

#[test]
fn batches_give_the_same_table_as_one_statement_for_each_record() {
    let (postgres, kafka, mut random) =
        (Postgres::started(), Kafka::shared(), fastrand::Rng::with_seed(7));
    // Plain keys may be reordered. Keys with several spellings, and tables with a trigger, may not.
    for (extra, is_padded) in [("", false), ("", true), (", parent int REFERENCES t", false)] {
        postgres.query(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id int PRIMARY KEY, n int, kept int DEFAULT -1{extra})"));
        let (mut rig, topic) = replica(&postgres, 1);
        let (mut expected, mut records) = (BTreeMap::new(), Vec::new());
        for n in 0..3000 {
            let id = random.u32(..200);
            let key = json!({ "id": format!("{id:0width$}", width = if is_padded { random.usize(..5) } else { 0 }) });
            let mut row = key.clone();
            row["n"] = json!(n);
            let kept = expected.remove(&id).map_or(-1, |(_, kept)| kept);
            match random.u8(..3) {
                0 => row = Value::Null,
                1 => drop(expected.insert(id, (n, kept))),
                _ => {
                    row["kept"] = json!(n);
                    expected.insert(id, (n, n));
                }
            }
            records.push((key.to_string(), row.to_string()));
        }
        kafka.send(
            records.iter().map(|(key, value)| BaseRecord::to(&topic).key(key).payload(value)),
        );
        rig.start().wait_for_metric("records_committed_total", records.len());
        let expected: Vec<_> =
            expected.iter().map(|(id, (n, kept))| format!("{id}|{n}|{kept}")).collect();
        assert_eq!(
            postgres.query("SELECT id, n, kept FROM t ORDER BY id"),
            expected,
            "{extra} {is_padded}"
        );
    }
}

#[test]
fn tasks_that_share_keys_and_add_columns_neither_deadlock_nor_restart() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    let (mut rig, topic) = replica(&postgres, 4);
    rig.pipeline["tasks"] = json!(4);
    rig.sink(json!({ "create_table": true, "evolve": true, "key": ["id"] }));
    let worker = rig.start();
    worker.wait_until_ready();
    for round in 0..30 {
        let mut ids: Vec<_> =
            (0..4).flat_map(|partition| (0..20).map(move |id| (partition, id))).collect();
        fastrand::shuffle(&mut ids);
        let values: Vec<_> = ids.iter().map(|(partition, id)| json!({ "id": id + round % 3 * 20, format!("c{}", round / 10 * 4 + partition): round }).to_string()).collect();
        kafka.send(ids.iter().zip(&values).map(|((partition, _), value)| {
            BaseRecord::<(), _>::to(&topic).partition(*partition).payload(value)
        }));
        wait_until("the round is read", || {
            worker.metric("records_read_total") >= f64::from(round + 1) * 80.0
        });
    }
    worker.wait_for_metric("records_committed_total", 30 * 80);
    assert_eq!((postgres.count("t"), postgres.query(COLUMNS).len()), (60, 13));
    assert_eq!(worker.metric("task_restarts_total"), 0.0, "{}", worker.log());
    assert_eq!(postgres.query("SELECT sum(deadlocks) FROM pg_stat_database"), ["0"]);
}

#[test]
fn a_value_that_is_too_long_for_its_column_is_rejected_and_not_cut_off() {
    let postgres = Postgres::started();
    postgres.query("CREATE DOMAIN code AS varchar(2); CREATE TABLE t (id int PRIMARY KEY, a varchar(2), b code, c bit(2), d char(2)[])");
    let lines = [
        r#"{"id":1,"a":"abc"}"#,
        r#"{"id":2,"b":"abc"}"#,
        r#"{"id":3,"c":"101"}"#,
        r#"{"id":4,"d":["abc"]}"#,
        r#"{"id":5,"a":"ab","b":"ab","c":"10","d":["ab"]}"#,
    ];
    let mut rig = into_table(&postgres, &[]);
    rig.sink(json!({ "mode": "upsert" }));
    let _worker = rig.start();
    for (count, line) in (1..).zip(lines) {
        append(&rig.folder().join("in.jsonl"), &format!("{line}\n"));
        wait_until("it is written", || postgres.count("t") + postgres.count("letters") == count);
    }
    assert_eq!(postgres.query("SELECT * FROM t"), ["5|ab|ab|10|{ab}"]);
}
