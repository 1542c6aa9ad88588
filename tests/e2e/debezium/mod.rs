//! The real Debezium, in a real Kafka Connect worker, feeds a replica.

use std::process::Command;

use serde_json::json;
use shardgate_test_rig::{Connect, Postgres, Rig, fetch_jars, request, wait_until};

use crate::rig_with_broker;

const DEBEZIUM: &str = "io.debezium:debezium-connector-postgres:3.7.1.Final";
const CONNECTOR: &str = "io.debezium.connector.postgresql.PostgresConnector";

/// Each table, and the name that Debezium gives it in a topic.
const TABLES: [(&str, &str); 3] =
    [("numbers", "numbers"), ("times", "times"), ("Big Documents", "Big_Documents")];

pub(crate) fn start_debezium(rig: &Rig, origin: &Postgres, time_mode: &str) -> Connect {
    let servers = std::env::var("SHARDGATE_SERVERS").unwrap();
    let folder = rig.folder().join("connect");
    std::fs::create_dir(&folder).unwrap();
    let mut java = Command::new("java");
    java.args(["-Xmx500m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp"]);
    java.arg(format!("{servers}/connect/*:{}:{}", fetch_jars(DEBEZIUM), folder.display()));
    let settings = [
        "key.converter=org.apache.kafka.connect.json.JsonConverter",
        "value.converter=org.apache.kafka.connect.json.JsonConverter",
        "value.converter.replace.null.with.default=false",
    ];
    let connect = Connect::launch(java, &rig.kafka.brokers, &folder, CONNECTOR, &settings);
    let config = json!({
        "connector.class": CONNECTOR, "database.hostname": "127.0.0.1", "database.port": origin.port,
        "database.user": "admin", "database.password": "unused", "database.dbname": "postgres",
        "plugin.name": "pgoutput", "topic.prefix": "shop", "skipped.operations": "none",
        "interval.handling.mode": "string", "time.precision.mode": time_mode,
        "topic.creation.default.partitions": 1, "topic.creation.default.replication.factor": 1,
    });
    let headers = ["Content-Type: application/json"];
    let reply =
        request(&connect.address, "PUT", "/connectors/shop/config", &headers, &config.to_string());
    assert_eq!(reply.code, 201, "{}", reply.text);
    connect
}

/// Every value as text, by its column's name. Returns nothing if the table does not exist yet.
fn contents(postgres: &Postgres, table: &str) -> Vec<String> {
    let columns = postgres.query(&format!(
        "SELECT format('%1$L, CASE WHEN %1$I IS NOT NULL THEN concat(%1$I) END', attname) FROM pg_attribute \
         WHERE attrelid = to_regclass('\"{table}\"') AND attnum > 0 ORDER BY attname"
    ));
    if columns.is_empty() {
        return columns;
    }
    postgres.query(&format!(
        "SELECT json_build_object({})::text AS row FROM \"{table}\" ORDER BY 1",
        columns.join(", ")
    ))
}

fn replicate(time_mode: &str) {
    let mut origin = Postgres::unstarted(&["wal_level=logical"]);
    origin.start();
    origin.query(include_str!("origin.sql"));
    let (replica, mut rig) = (Postgres::started(), rig_with_broker(1, &[]));
    let _debezium = start_debezium(&rig, &origin, time_mode);
    wait_until("the snapshot is taken", || {
        let topics = rig.kafka.topics();
        TABLES.iter().all(|(_, name)| topics.contains(&format!("shop.public.{name}")))
    });

    rig.pipeline["tasks"] = json!(2);
    rig.pipeline["source"] =
        json!({ "type": "kafka", "brokers": rig.kafka.brokers, "pattern": r"shop\.public\..*" });
    rig.pipeline["transforms"] = json!([{ "type": "debezium" }]);
    rig.pipeline["sink"] = json!({
        "type": "postgres", "url": replica.url, "table": "{table}", "mode": "upsert", "create_table": true, "evolve": true,
    });
    let changes = [
        "CALL add_rows(101, 300); UPDATE \"Big Documents\" SET version = version + 1",
        "UPDATE numbers SET whole = whole + 1, note = NULL WHERE small < 50; DELETE FROM times WHERE day < '2026-03-01'; \
         UPDATE numbers SET id = id + 5000 WHERE small = 7; DELETE FROM \"Big Documents\" WHERE name = 'doc 11'",
        "TRUNCATE times; CALL add_rows(301, 400); \
         INSERT INTO times (id, day, clock, local, short_local, instant, period) VALUES \
         (gen_random_uuid(), 'infinity', NULL, 'infinity', '-infinity', '-infinity', '-1.5 seconds'), \
         (gen_random_uuid(), '0044-03-15 BC', '00:00', '0044-03-15 12:00 BC', '12026-01-01', '0044-03-15 12:00 BC', '0')",
        "ALTER TABLE numbers ADD rank integer NOT NULL DEFAULT 5, ADD seen timestamptz, ALTER whole TYPE bigint, ALTER price TYPE numeric(16, 4); \
         UPDATE numbers SET rank = 6, seen = now(), whole = 5000000000, price = 0.0001 WHERE small = 9",
        "UPDATE \"Big Documents\" SET version = version + 1, body = 'short' WHERE name < 'doc 2'; \
         UPDATE \"Big Documents\" SET version = version + 1",
    ];
    for change in changes {
        let worker = rig.start();
        worker.wait_until_ready();
        origin.query(change);
        worker.wait_for_metric("records_read_total", 1);
        worker.kill();
    }

    let worker = rig.start();
    origin.query("INSERT INTO \"Big Documents\" (name, version) VALUES ('last', 0); INSERT INTO numbers (id) VALUES (-1); \
                  INSERT INTO times (id, day) VALUES (gen_random_uuid(), '1000-01-01')");
    for last in [
        "\"Big_Documents\" WHERE name = 'last'",
        "numbers WHERE id = -1",
        "times WHERE day = '1000-01-01'",
    ] {
        replica.wait_for(last, 1);
    }
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    for (table, copy) in TABLES {
        let (expected, found) = (contents(&origin, table), contents(&replica, copy));
        assert_eq!(found.len(), expected.len(), "{table}");
        found
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| assert_eq!(found, expected, "{table}"));
    }
    let types = "SELECT string_agg(format_type(atttypid, atttypmod), ', ' ORDER BY attnum) FROM pg_attribute \
                 WHERE attrelid = 'times'::regclass AND attnum > 0";
    if time_mode == "adaptive" {
        assert_eq!(replica.query(types), origin.query(types));
    }
}

#[test]
fn a_replica_equals_its_origin_through_changes_of_rows_and_columns_and_kills() {
    replicate("adaptive");
}

#[test]
fn a_replica_equals_its_origin_with_structured_times() {
    replicate("structured");
}
