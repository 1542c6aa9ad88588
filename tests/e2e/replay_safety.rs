//! A replay never overwrites newer data, and never reports as delivered what was not.

use std::time::Duration;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Postgres, Rig, wait_until};

use crate::postgres::into_table;
use crate::rig;

fn run_until(rig: &mut Rig, letters: usize, records: usize) {
    let worker = rig.start();
    worker.wait_for_metric("dead_letters_total", letters);
    worker.wait_for_metric("records_committed_total", records);
    worker.stop();
}

fn states(rig: &Rig) -> Vec<String> {
    let lines = rig.tool("dlq show", &["--all", "--json"]).expect(0, &[]).stdout;
    let state =
        |line| serde_json::from_str::<Value>(line).unwrap()["state"].as_str().unwrap().into();
    lines.lines().map(state).collect()
}

fn accounts(postgres: &Postgres, rig: &mut Rig) {
    postgres.query(
        "CREATE TABLE t (id int PRIMARY KEY, balance int CONSTRAINT covered CHECK (balance >= 0))",
    );
    rig.pipeline["sink"] = json!({ "type": "postgres", "url": postgres.url, "table": "t", "mode": "upsert", "key": ["id"] });
    rig.pipeline["errors"] = json!({ "dead_letter_table": "letters" });
}

#[test]
fn an_upsert_that_a_later_row_or_a_deletion_has_overtaken_is_superseded() {
    let (postgres, mut rig) = (Postgres::started(), rig(1));
    let kafka = shardgate_test_rig::Kafka::shared();
    let topic = rig.read_from_kafka(&kafka, 1);
    accounts(&postgres, &mut rig);
    let changes = [
        (1, Some(-5)),
        (1, Some(100)),
        (2, Some(-5)),
        (2, None),
        (3, Some(7)),
        (3, Some(-5)),
        (4, Some(-5)),
        (4, Some(-6)),
    ];
    let changes = changes.map(|(id, balance)| {
        (id.to_string(), balance.map(|balance| json!({ "id": id, "balance": balance }).to_string()))
    });
    kafka.send(changes.iter().map(|(key, value)| BaseRecord {
        payload: value.as_ref(),
        ..BaseRecord::to(&topic).key(key)
    }));
    run_until(&mut rig, 5, 3);
    postgres.query("ALTER TABLE t DROP CONSTRAINT covered");

    let report = rig.tool("dlq replay", &["--json"]).json();
    assert_eq!(postgres.query("SELECT * FROM t ORDER BY id"), ["1|100", "3|-5", "4|-6"]);
    assert_eq!([&report["delivered"], &report["superseded"]], [3, 2]);
    assert_eq!(states(&rig), ["superseded", "superseded", "replayed", "replayed", "replayed"]);
}

#[test]
fn so_is_one_that_a_transform_has_rejected_and_whose_key_went_on_in_a_child_shard() {
    let (postgres, mut rig) = (Postgres::started(), rig(1));
    accounts(&postgres, &mut rig);
    let put = |rig: &Rig, value: Value| {
        rig.kinesis.stream(|stream| stream.put("any", value.to_string().into_bytes()))
    };
    put(&rig, json!({ "id": 1, "balance": "5" }));
    put(&rig, json!({ "id": 2, "balance": "5" }));
    rig.kinesis.stream(|stream| stream.split(0));
    put(&rig, json!({ "id": "1", "balance": 100 }));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": ".balance += 0" }]);
    let worker = rig.start();
    postgres.wait_for("t", 1);
    rig.pipeline["transforms"] = json!([]);
    rig.tool("dlq replay", &[]).expect(0, &["is superseded", "1 records delivered"]);
    assert_eq!(postgres.query("SELECT * FROM t ORDER BY id"), ["1|100", "2|5"]);
    worker.stop();
}

#[test]
fn so_is_an_earlier_piece_of_one_line_and_without_the_source_a_letter_waits() {
    let postgres = Postgres::started();
    let mut rig = into_table(
        &postgres,
        &[r#"[{"id":1,"balance":-5},{"id":1,"balance":100},{"id":2,"balance":-5}]"#],
    );
    accounts(&postgres, &mut rig);
    rig.pipeline["transforms"] = json!([{ "type": "split", "format": "json_array" }]);
    run_until(&mut rig, 2, 1);
    rig.tool("dlq replay", &[]).expect(1, &["is superseded", "rejected again"]);
    assert_eq!(states(&rig), ["superseded", "rejected_again", "waiting"]);

    postgres.query("ALTER TABLE t DROP CONSTRAINT covered");
    std::fs::write(rig.folder().join("in.jsonl"), "").unwrap();
    rig.tool("dlq replay", &[]).expect(1, &["could overwrite newer data", "--unchecked"]);
    assert_eq!((postgres.count("t"), &*states(&rig)[2]), (1, "waiting"));
    rig.tool("dlq replay", &["--unchecked"]).expect(0, &[]);
    assert_eq!(postgres.query("SELECT * FROM t ORDER BY id"), ["1|100", "2|-5"]);
}

#[test]
fn keys_are_compared_as_the_server_compares_them() {
    let postgres = Postgres::started();
    postgres.query("CREATE EXTENSION citext");
    for (column, letter, later) in [
        ("timestamptz", "2026-01-12T07:00:00Z", "12 Jan 2026 07:00 GMT"),
        ("citext", "Bob@x.example", "bob@x.example"),
        ("char(4)", "ab", "ab  "),
        ("inet", "2001:db8::1", "2001:0db8:0:0:0:0:0:1"),
        ("numeric", "1e1", "10.00"),
    ] {
        let lines = [(letter, "old"), (later, "new")]
            .map(|(key, note)| json!({ "k": key, "note": note }).to_string());
        let mut rig = into_table(&postgres, &[&lines[0], &lines[1]]);
        postgres.query(&format!(
            "CREATE TABLE t (k {column} PRIMARY KEY, note text CONSTRAINT c CHECK (note <> 'old'))"
        ));
        rig.sink(json!({ "mode": "upsert", "key": ["k"] }));
        rig.pipeline["errors"] = json!({ "dead_letter_table": "letters" });
        run_until(&mut rig, 1, 1);
        postgres.query("ALTER TABLE t DROP CONSTRAINT c");
        rig.tool("dlq replay", &[]).expect(0, &["is superseded"]);
        assert_eq!(postgres.query("SELECT note FROM t"), ["new"], "{column}");
        postgres.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE EXTENSION citext");
    }
}

#[test]
fn a_piece_that_cannot_be_told_from_its_siblings_waits() {
    let postgres = Postgres::started();
    let mut rig = into_table(&postgres, &[r#"[{"id":1,"balance":-5},{"id":1,"balance":100}]"#]);
    accounts(&postgres, &mut rig);
    let split = json!({ "type": "split", "format": "json_array" });
    rig.pipeline["transforms"] = json!([split]);
    run_until(&mut rig, 1, 1);
    postgres.query("ALTER TABLE t DROP CONSTRAINT covered");
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": ".[].balance += 1" }, split]);
    rig.tool("dlq replay", &[]).expect(1, &["several pieces with that key"]);
    assert_eq!(postgres.query("SELECT * FROM t"), ["1|100"]);
}

#[test]
fn a_deletion_that_arrives_during_a_replay_s_commit_removes_the_replayed_row() {
    let (postgres, mut rig) = (Postgres::started(), rig(1));
    let kafka = shardgate_test_rig::Kafka::shared();
    let topic = rig.read_from_kafka(&kafka, 1);
    accounts(&postgres, &mut rig);
    kafka.produce(&topic, "1", r#"{"id":1,"balance":-5}"#);
    let worker = rig.start();
    worker.wait_for_metric("dead_letters_total", 1);
    postgres.query(
        "ALTER TABLE t DROP CONSTRAINT covered;
         CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS
           'BEGIN PERFORM pg_sleep(5); RETURN NEW; END';
         CREATE TRIGGER slow BEFORE INSERT ON shardgate_checkpoints FOR EACH ROW
           WHEN (position('replay' IN NEW.key) > 0) EXECUTE FUNCTION slow()",
    );
    let replay = rig.start_tool("dlq replay", &[]);
    let sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    wait_until("the replay is committing", || !postgres.query(sleeping).is_empty());
    kafka.send([BaseRecord::<str, str>::to(&topic).key("1")]);
    replay.finish().expect(0, &[]);
    worker.wait_for_metric("records_committed_total", 1);
    assert_eq!(postgres.count("t"), 0);
}

#[test]
fn a_compacted_topic_keeps_its_newest_value() {
    let mut rig = rig(1);
    rig.kafka.create_topic(&rig.name, 1, &[("cleanup.policy", "compact")]);
    rig.keep_dead_letters();
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": "if . < 0 then error end" }]);
    for (key, value) in [("a", "-1"), ("b", "-2"), ("a", "3")] {
        rig.kinesis.stream(|stream| stream.put(key, value.as_bytes()));
    }
    run_until(&mut rig, 2, 1);
    rig.pipeline["transforms"] = json!([]);
    rig.tool("dlq replay", &[]).expect(0, &["1 more are superseded"]);
    let values = rig.read(Isolation::Committed).into_iter().map(|message| message.value);
    assert_eq!(values.collect::<Vec<_>>(), ["3", "-2"]);
}

#[test]
fn a_letter_without_its_value_is_read_again_from_each_source_and_stays_redacted() {
    let (large, kafka) = ("x".repeat(20_000), shardgate_test_rig::Kafka::shared());
    let values =
        [json!({ "card": "1" }), json!({ "card": "2", "text": large }), json!({ "card": "3" })]
            .map(|value| value.to_string());
    for source in ["kinesis", "aggregate", "kafka", "file"] {
        let mut rig = rig(1);
        match source {
            "kinesis" => values.iter().for_each(|value| {
                drop(rig.kinesis.stream(|stream| stream.put("key", value.as_bytes())))
            }),
            "aggregate" => {
                let aggregate = shardgate_kinesis_fake::aggregate(
                    &values.each_ref().map(|value| ("key", value)),
                );
                rig.kinesis.stream(|stream| stream.put("key", aggregate));
            }
            "kafka" => {
                let topic = rig.read_from_kafka(&kafka, 1);
                values.iter().for_each(|value| kafka.produce(&topic, "key", value));
            }
            _ => drop(rig.read_from_file(values.join("\n") + "\n")),
        }
        for topic in [rig.keep_dead_letters(), rig.name.clone()] {
            kafka.create_topic(&topic, 1, &[("max.message.bytes", "10000")]);
        }
        rig.pipeline["transforms"] =
            json!([{ "type": "mask_field", "fields": ["card"], "replacement": "*" }]);
        run_until(&mut rig, 1, 2);
        kafka.configure_topic(&rig.name, &[("max.message.bytes", "100000")]);
        rig.tool("dlq replay", &[]).expect(0, &["1 records delivered"]);
        let delivered = rig.read(Isolation::Committed);
        assert_eq!(delivered.len(), 3, "{source}");
        let redacted = json!({ "card": "*", "text": large }).to_string();
        assert!(delivered[2].value == redacted, "{source}");
    }
}

#[test]
fn if_the_source_no_longer_has_it_the_letter_stays_waiting_until_it_is_discarded() {
    let mut rig = rig(1);
    for topic in [rig.keep_dead_letters(), rig.name.clone()] {
        rig.kafka.create_topic(&topic, 1, &[("max.message.bytes", "10000")]);
    }
    rig.kinesis.stream(|stream| stream.put("key", vec![b'x'; 20_000]));
    run_until(&mut rig, 1, 0);
    rig.kinesis.stream(|stream| {
        stream.backdate(Duration::from_hours(48).as_millis() as u64);
        stream.empty_time_per_page = Duration::from_hours(6);
        stream.put("key", &b"later"[..])
    });
    rig.kafka.configure_topic(&rig.name, &[("max.message.bytes", "100000")]);
    for _ in 0..2 {
        rig.tool("dlq replay", &[]).expect(1, &["the source no longer has it", "stay waiting"]);
        assert_eq!(states(&rig), ["waiting"]);
    }
    rig.tool("dlq replay", &["--discard-unusable"]).expect(0, &[]);
    assert_eq!((states(&rig), rig.read(Isolation::Committed).len()), (vec!["discarded".into()], 0));
}
