//! `mode: upsert` keeps a table equal to its origin.

use std::collections::BTreeMap;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{IcebergCatalog, Kafka, Postgres, wait_until};

use super::{TABLE, into_catalog, put, read_with, reasons, sorted};
use crate::debezium::start_debezium;
use crate::rig_with_broker;

#[test]
fn the_last_change_of_each_key_wins_across_commits_and_partitions() {
    let (catalog, kafka) = (IcebergCatalog::start(None), Kafka::shared());
    let mut rig = into_catalog(
        &catalog,
        1,
        json!({ "mode": "upsert", "key": ["id"], "partition_by": ["state"] }),
    );
    let topic = rig.read_from_kafka(&kafka, 1);
    let (worker, mut model, mut random) =
        (rig.start(), BTreeMap::new(), fastrand::Rng::with_seed(1));
    for round in 1..=14 {
        let mut changes = Vec::new();
        for version in 0..100 {
            let id = random.i64(0..60);
            let row = (random.u8(..4) > 0).then(
                || json!({ "id": id, "state": random.u8(..3), "version": round * 100 + version }),
            );
            changes.push((id.to_string(), row.as_ref().map(Value::to_string)));
            model.insert(id, row);
        }
        kafka.send(changes.iter().map(|(key, value)| BaseRecord {
            payload: value.as_ref(),
            ..BaseRecord::to(&topic).key(key)
        }));
        worker.wait_for_metric("records_committed_total", round * 100);
        if round == 2 {
            catalog.run("rewrite", TABLE);
        }
    }
    let expected: Vec<_> = model.into_values().flatten().collect();
    assert_eq!(sorted(catalog.rows(TABLE)), expected);
    assert_eq!(read_with("duckdb", &catalog, TABLE, None), expected);
}

#[test]
fn a_replayed_dead_letter_does_not_replace_a_newer_row() {
    let (catalog, kafka) = (IcebergCatalog::start(None), Kafka::shared());
    let mut rig = into_catalog(&catalog, 1, json!({ "mode": "upsert", "key": ["id"] }));
    let topic = rig.read_from_kafka(&kafka, 1);
    rig.keep_dead_letters();
    kafka.produce(&topic, "1", r#"{"id":1,"version":1}"#);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    kafka.produce(&topic, "1", r#"{"id":1,"version":2,"new":true}"#);
    kafka.produce(&topic, "2", r#"{"id":2,"version":1,"new":true}"#);
    kafka.produce(&topic, "1", r#"{"id":1,"version":3}"#);
    assert!(reasons(&rig, 2)[0].contains("the field `new` has no column"));
    worker.wait_for_metric("records_committed_total", 2);
    rig.tool("dlq replay", &[]).expect(2, &["shardgate stop"]);
    worker.stop();
    rig.sink(json!({ "evolve": true }));
    rig.tool("dlq replay", &[]).expect(0, &["superseded"]);
    let expected = [
        json!({ "id": 1, "version": 3, "new": null }),
        json!({ "id": 2, "version": 1, "new": true }),
    ];
    assert_eq!(sorted(catalog.rows(TABLE)), expected);
}

#[test]
fn a_replay_is_refused_while_a_worker_without_kafka_runs_the_pipeline() {
    let catalog = IcebergCatalog::start(None);
    let mut rig = into_catalog(&catalog, 1, json!({ "mode": "upsert", "key": ["id"] }));
    rig.worker_file.as_object_mut().unwrap().remove("kafka");
    rig.pipeline["checkpoints"] = json!({ "path": rig.folder().join("state") });
    rig.pipeline["errors"] = json!({ "dead_letter_path": rig.folder().join("letters") });
    put(&rig, [json!({ "id": 1 })]);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    put(&rig, [json!({ "id": 2, "new": true })]);
    worker.wait_for_metric("dead_letters_total", 1);
    rig.tool("dlq replay", &[]).expect(2, &["shardgate stop"]);

    // Between its attempts, a task holds no claim.
    catalog.set_rules(json!({ "down": true }));
    put(&rig, [json!({ "id": 3 })]);
    worker.wait_for_error("HTTP 503");
    rig.tool("dlq replay", &[]).expect(2, &["shardgate stop"]);
    catalog.set_rules(json!({}));
    wait_until("the third row is written", || catalog.total_records(TABLE) == 2);

    worker.kill();
    rig.sink(json!({ "evolve": true }));
    rig.tool("dlq replay", &[]).expect(0, &[]);
    assert_eq!(sorted(catalog.rows(TABLE))[1], json!({ "id": 2, "new": true }));
}

#[test]
fn a_dynamodb_stream_keeps_a_table_equal_to_its_origin() {
    let catalog = IcebergCatalog::start(None);
    let mut rig = into_catalog(&catalog, 1, json!({ "mode": "upsert", "evolve": true }));
    rig.pipeline["transforms"] =
        json!([{ "type": "dynamodb", "value": "item", "tombstones": true }]);
    let event = |name: &str, id: &str, total: &str| {
        let image = json!({ "id": { "S": id }, "total": { "N": total }, "to": { "M": { "tags": { "L": [{ "S": "a" }] } } }, "note": { "NULL": true } });
        let image = if name == "REMOVE" { Value::Null } else { image };
        json!({ "eventID": id, "tableName": "orders", "eventName": name, "dynamodb": { "Keys": { "id": { "S": id } }, "NewImage": image } })
    };
    super::put(&rig, [event("INSERT", "a", "1.5"), event("INSERT", "b", "2")]);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 2);
    super::put(&rig, [event("MODIFY", "a", "3.25"), event("REMOVE", "b", "")]);
    worker.wait_for_metric("records_committed_total", 4);
    assert_eq!(
        catalog.rows(TABLE),
        [json!({ "id": "a", "total": "3.25", "to": r#"{"tags":["a"]}"# })]
    );
}

#[test]
fn a_debezium_replica_equals_its_origin_through_kills_a_freeze_lost_replies_and_maintenance() {
    const REPLICA: &str = "replica.orders";
    let mut origin = Postgres::unstarted(&["wal_level=logical"]);
    origin.start();
    origin.query(
        "CREATE TABLE orders (id int PRIMARY KEY, total numeric(12, 2), exact numeric, day date, at timestamptz,
                              token uuid, document jsonb, sizes int[], body text);
         ALTER TABLE orders ALTER body SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
         CREATE PROCEDURE add(first int, last int) LANGUAGE sql AS $$
           INSERT INTO orders SELECT n, n / 4.0, n + 0.1234567890123456789012345, date '2026-01-31' + n % 2,
             '2026-01-31 08:00:01.000001Z', md5(n::text)::uuid, jsonb_build_object('n', n), ARRAY[n, NULL], repeat('x', 3000)
           FROM generate_series(first, last) n $$;
         CALL add(1, 100)",
    );
    let (catalog, mut rig) = (IcebergCatalog::start(None), rig_with_broker(1, &[]));
    let _debezium = start_debezium(&rig, &origin, "adaptive");
    wait_until("the snapshot is taken", || {
        rig.kafka.topics().contains(&"shop.public.orders".to_owned())
    });
    rig.pipeline["tasks"] = json!(4);
    rig.pipeline["commit"] = json!({ "interval": "200ms" });
    rig.pipeline["source"] =
        json!({ "type": "kafka", "brokers": rig.kafka.brokers, "topics": ["shop.public.orders"] });
    rig.pipeline["transforms"] = json!([{ "type": "debezium" }]);
    rig.pipeline["sink"] = catalog.sink("replica.{table}");
    rig.sink(json!({ "mode": "upsert", "evolve": true, "partition_by": ["day"] }));
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    let expected = || {
        let text = "jsonb_build_object('total', total::text, 'exact', exact::text, 'document', document::text, \
                    'at', to_char(at AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS.US\"Z\"'))";
        let rows =
            origin.query(&format!("SELECT to_jsonb(orders) || {text} FROM orders ORDER BY id"));
        rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect::<Vec<Value>>()
    };
    let catch_up = || {
        wait_until("the replica equals its origin", || sorted(catalog.rows(REPLICA)) == expected())
    };

    catalog.set_rules(json!({ "lose_replies": 1 }));
    let worker = rig.start();
    catch_up();
    catalog.set_rules(json!({ "hold_commits": true }));
    origin.query("UPDATE orders SET total = total + 1, day = day + 1 WHERE id % 3 = 0; DELETE FROM orders WHERE id % 10 = 0");
    wait_until("a commit is held", || catalog.held() == 2);
    worker.kill();
    let frozen = rig.start();
    wait_until("the commit is repeated", || catalog.held() > 2);
    frozen.process.freeze();
    catalog.set_rules(json!({}));

    let worker = rig.start();
    origin.query("UPDATE orders SET id = id + 1000 WHERE id < 20; UPDATE orders SET total = 0 WHERE id % 3 = 0");
    catch_up();
    catalog.run("rewrite", REPLICA);
    catalog.run("expire", REPLICA);
    frozen.process.thaw();
    origin.query("ALTER TABLE orders ADD rank int, ALTER id TYPE bigint; UPDATE orders SET rank = 1, id = 5000000000 WHERE id = 21");
    catch_up();
    assert_eq!(read_with("duckdb", &catalog, REPLICA, None), expected());
    frozen.kill();
    worker.kill();

    origin.query("TRUNCATE orders; CALL add(1, 10); DELETE FROM orders WHERE id = 5");
    let _worker = rig.start();
    catch_up();
}
