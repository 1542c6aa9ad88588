//! Records that could make the `postgres` sink create a wrong table, change a value, or stall.

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Postgres};

use crate::postgres::into_table;
use crate::postgres_replica::{event, replica, typed};

#[test]
fn a_record_from_before_a_new_column_gets_its_default_whenever_it_arrives() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    let old = |id: u32| json!({ "id": id }).to_string();
    let (text, invalid) = (
        json!({ "type": "string", "default": "it's \\ new" }),
        json!({ "type": "string", "name": "io.debezium.data.Json", "default": "x" }),
    );
    for (exists, kind, default) in
        [(true, &text, "it's \\ new"), (false, &text, "it's \\ new"), (true, &invalid, "NULL")]
    {
        postgres.query("DROP TABLE IF EXISTS t");
        if exists {
            postgres.query("CREATE TABLE t (id int PRIMARY KEY)");
        }
        let (mut rig, topic) = replica(&postgres, 1);
        rig.sink(json!({ "create_table": true, "evolve": true, "key": ["id"] }));
        kafka.produce(&topic, "1", &old(1));
        kafka.produce(&topic, "2", &typed(kind, 2, json!(null)));
        let _worker = rig.start();
        postgres.wait_for("t", 2);
        kafka.produce(&topic, "3", &old(3));
        postgres.wait_for("t", 3);
        assert_eq!(postgres.query("SELECT n FROM t ORDER BY id"), [default, "NULL", default]);
    }
}

#[test]
fn the_first_usable_key_makes_the_primary_key_and_a_wider_key_replaces_no_row() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    let (mut rig, topic) = replica(&postgres, 1);
    rig.sink(json!({ "create_table": true }));
    let keys = ["oops", r#"{"id":1,"ID":1}"#, r#"{"shop":7}"#, r#"{"shop":7,"id":3}"#];
    let values = [0, 1, 2, 3].map(|id| json!({ "shop": 7, "id": id }).to_string());
    kafka.send(
        keys.iter()
            .zip(&values)
            .map(|(key, value)| BaseRecord::to(&topic).key(*key).payload(value)),
    );
    rig.start().wait_for_metric("records_committed_total", 2);
    assert_eq!(postgres.query("SELECT shop, id FROM t"), ["7|2"]);
    assert_eq!(postgres.count("letters WHERE reason LIKE '%more fields than%'"), 2);
}

#[test]
fn an_undeclared_value_is_stored_exactly_or_rejects_only_its_record() {
    let postgres = Postgres::started();
    postgres.query(
        "CREATE TABLE t (id int, a real, b float8, seen numeric(4,1), zip bigint, ok boolean); \
         CREATE VIEW v AS SELECT seen FROM t",
    );
    let long_name = json!({ "id": 6, "İ".repeat(30): 1 }).to_string();
    let lines = [
        r#"{"id":1,"a":16777217,"b":9007199254740993,"zip":"12","ok":"true"}"#,
        r#"{"id":2,"seen":1.25}"#,
        r#"{"id":3,"zip":"01234"}"#,
        r#"{"id":4,"ok":"no"}"#,
        r#"{"id":5,"a":0.1,"seen":1.5}"#,
        &long_name,
    ];
    let mut rig = into_table(&postgres, &lines);
    rig.sink(json!({ "evolve": true, "lowercase_names": true }));
    let _worker = rig.start();
    postgres.wait_for("letters", 3);
    postgres.wait_for("t", 3);
    assert_eq!(
        postgres.query("SELECT id, a, b, seen, zip, ok FROM t WHERE id < 6 ORDER BY id"),
        ["1|16777217|9007199254740993|NULL|12|t", "5|0.1|NULL|1.5|NULL|NULL"]
    );
}

#[test]
fn a_topic_with_the_name_of_an_index_or_a_type_is_rejected() {
    let postgres = Postgres::started();
    postgres.query("CREATE TABLE a (\"to\" text PRIMARY KEY); CREATE TYPE mood AS ENUM ()");
    let mut rig =
        into_table(&postgres, &[r#"{"to":"a_pkey"}"#, r#"{"to":"mood"}"#, r#"{"to":"a"}"#]);
    rig.pipeline["transforms"] = json!([{ "type": "jq", "topic": ".to" }]);
    rig.sink(json!({ "table": "{topic}", "create_table": true }));
    let _worker = rig.start();
    postgres.wait_for("letters", 2);
    postgres.wait_for("a", 1);
}

#[test]
fn events_without_schemas_fill_json_columns_in_the_tables_that_they_name() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    postgres.query("CREATE TABLE a (id int PRIMARY KEY, doc jsonb, note text); CREATE TABLE b (LIKE a INCLUDING ALL)");
    let (mut rig, topic) = replica(&postgres, 1);
    rig.pipeline["transforms"] = json!([
        { "type": "debezium", "route_by_table": true }, { "type": "jq", "value": "if . then .id += 0 end" },
    ]);
    rig.sink(json!({ "table": "{topic}" }));
    let row = json!({ "id": 1, "doc": "{\"n\": 1}", "note": "{\"n\":  1}" });
    for (operation, table) in [("c", "b"), ("c", "a"), ("t", "b")] {
        let source = json!({ "table": table }).to_string();
        let event = event(operation, row.clone()).replace("{}", &source);
        kafka.produce(&topic, r#"{"id":1}"#, &event);
    }
    rig.start().wait_for_metric("records_committed_total", 3);
    assert_eq!(postgres.query("SELECT doc -> 'n', note FROM a"), ["1|{\"n\":  1}"]);
    assert_eq!(postgres.count("b"), 0);
}
