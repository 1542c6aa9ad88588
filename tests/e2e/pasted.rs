//! The configs of Confluent's and Debezium's connectors, sent to the API as they are.

use serde_json::{Value, json};
use shardgate_kinesis_fake::STREAM;
use shardgate_test_rig::{Postgres, S3, Worker, wait_until};

use crate::rig;

#[track_caller]
fn create(worker: &Worker, name: &str, mut config: Value, value_has_schema: bool) {
    config["key.converter"] = json!("org.apache.kafka.connect.storage.StringConverter");
    config["value.converter"] = json!("org.apache.kafka.connect.json.JsonConverter");
    config["value.converter.schemas.enable"] = json!(value_has_schema);
    (config["tasks.max"], config["tasks.max.enforce"]) = (json!("1"), json!("true"));
    config["connector.plugin.version"] = json!("10.5.0");
    let (code, reply) =
        worker.call("POST", "/connectors", &json!({ "name": name, "config": config }));
    assert_eq!(code, 201, "{reply}");
}

#[test]
fn a_kinesis_source_feeds_an_s3_sink_and_both_jdbc_sinks() {
    let (postgres, s3, mut rig) = (Postgres::started(), S3::start(), rig(1).clustered());
    rig.without_files();
    let row = json!({ "type": "struct", "field": "after", "fields": [
        { "field": "ID", "type": "int32" }, { "field": "day", "type": "int32", "name": "io.debezium.time.Date" },
    ] });
    let change = json!({
        "schema": { "type": "struct", "fields": [row, { "field": "ts_ms", "type": "int64" }] },
        "payload": { "op": "c", "source": {}, "after": { "ID": 7, "day": 20484 }, "ts_ms": 1_769_846_400_000_u64 },
    });
    rig.kinesis.stream(|stream| stream.put("7", change.to_string().into_bytes()));
    let (worker, topic) = (rig.start(), format!("{}.orders", rig.name));
    worker.wait_until_ready();

    create(
        &worker,
        "in",
        json!({
            "connector.class": "io.confluent.connect.kinesis.KinesisSourceConnector", "kafka.topic": topic,
            "kinesis.stream": STREAM, "kinesis.region": "US_EAST_1", "kinesis.base.url": rig.kinesis.endpoint(),
            "kinesis.position": "TRIM_HORIZON", "kinesis.shard.id": ".*", "kinesis.record.limit": "500",
            "confluent.license": "", "confluent.topic.bootstrap.servers": "broker:9092",
            "topic.creation.default.partitions": "2", "topic.creation.default.replication.factor": "-1",
            "producer.override.compression.type": "zstd",
        }),
        false,
    );
    wait_until("the topic exists", || rig.kafka.topics().contains(&topic));
    assert_eq!(rig.kafka.partitions(&topic), 2);

    let lake = json!({
        "connector.class": "io.confluent.connect.s3.S3SinkConnector", "topics": topic, "s3.bucket.name": "lake",
        "s3.region": "us-east-1", "store.url": s3.endpoint(), "storage.class": "io.confluent.connect.s3.storage.S3Storage",
        "format.class": "io.confluent.connect.s3.format.json.JsonFormat", "flush.size": "1000", "rotate.schedule.interval.ms": "200",
        "topics.regex": "__TOPICS_REGEX_PLACEHOLDER", "consumer.override.max.poll.records": "10",
    });
    let mut by_time = lake.clone();
    by_time.as_object_mut().unwrap().extend(json!({
        "topics.dir": "by-time", "partitioner.class": "io.confluent.connect.storage.partitioner.TimeBasedPartitioner",
        "path.format": "'dt'=YYYY-MM-dd/'hour'=HH", "partition.duration.ms": "3600000", "locale": "en-US",
        "timezone": "Asia/Tokyo", "timestamp.extractor": "RecordField", "timestamp.field": "ts_ms",
    }).as_object().unwrap().clone());
    create(&worker, "lake", lake, true);
    create(&worker, "by-time", by_time, true);

    let url =
        format!("jdbc:postgresql://127.0.0.1:{}/postgres?stringtype=unspecified", postgres.port);
    create(
        &worker,
        "confluent",
        json!({
            "connector.class": "io.confluent.connect.jdbc.JdbcSinkConnector", "topics": topic, "connection.url": url,
            "connection.user": "admin", "connection.password": "hunter2", "table.name.format": "copy", "insert.mode": "upsert",
            "pk.mode": "record_value", "pk.fields": "ID", "auto.create": "true", "auto.evolve": "true", "batch.size": "3000",
            "transforms": "unwrap", "transforms.unwrap.type": "io.debezium.transforms.ExtractNewRecordState",
            "transforms.unwrap.drop.tombstones": "false", "transforms.unwrap.add.fields": "op",
        }),
        true,
    );
    create(
        &worker,
        "debezium",
        json!({
            "connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector", "topics": topic, "connection.url": url,
            "connection.username": "admin", "insert.mode": "upsert", "delete.enabled": "true", "primary.key.mode": "record_value",
            "primary.key.fields": "ID", "schema.evolution": "basic", "use.time.zone": "UTC",
        }),
        true,
    );

    let table = topic.replace('.', "_");
    postgres.wait_for("copy", 1);
    postgres.wait_for(&table, 1);
    assert_eq!(postgres.query(r#"SELECT "ID", day, __op FROM copy"#), ["7|2026-01-31|c"]);
    assert_eq!(postgres.query(&format!("SELECT id, day FROM {table}")), ["7|2026-01-31"]);
    wait_until("both objects are written", || s3.visible().len() == 2);
    let folders =
        [format!("by-time/{topic}/dt=2026-01-31/hour=17/"), format!("topics/{topic}/partition=")];
    for (key, folder) in s3.visible().iter().zip(folders) {
        assert!(key.starts_with(&folder) && !key.contains("HIVE"), "{key}");
    }
    assert_eq!(
        worker.call("GET", "/connectors/confluent/config", &Value::Null).1["connection.password"],
        "[hidden]"
    );
}

#[test]
fn all_problems_come_in_one_reply_under_their_own_keys_and_secrets_are_shown_only_on_request() {
    let mut rig = rig(1).clustered();
    rig.without_files();
    rig.worker_file["api"]["show_secrets"] = json!(true);
    let worker = rig.start();
    worker.wait_until_ready();
    let mut config = json!({
        "connector.class": "io.confluent.connect.jdbc.JdbcSinkConnector", "name": "copy", "topics": "a",
        "connection.url": "jdbc:postgresql://127.0.0.1:1/shop", "connection.password": "hunter2",
    });
    let wrong = json!({
        "pk.mode": "kafka", "auto.create": "yes", "db.timezone": "Europe/Oslo", "no.such.key": "1", "no.other.key": "1",
        "connection.user": "${HOME}", "tasks.max": "0", "value.converter": "com.example.Own",
        "consumer.override.sasl.jaas.config": "x",
    });
    let mut all = config.clone();
    all.as_object_mut().unwrap().extend(wrong.as_object().unwrap().clone());
    let (_, reply) =
        worker.call("PUT", "/connector-plugins/JdbcSinkConnector/config/validate", &all);
    let values = reply["configs"].as_array().unwrap().iter().map(|each| &each["value"]);
    let mut found: Vec<_> = values
        .filter(|value| value["errors"] != json!([]))
        .map(|value| value["name"].as_str().unwrap())
        .collect();
    let mut expected: Vec<_> = wrong.as_object().unwrap().keys().collect();
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
    assert_eq!(reply["error_count"], expected.len());
    assert!(
        reply["configs"]
            .as_array()
            .unwrap()
            .iter()
            .any(|each| each["definition"]["name"] == "topics")
    );

    // Terraform's provider polls until it reads back what it sent.
    config["batch.size"] = json!("10");
    assert_eq!(worker.call("PUT", "/connectors/copy/config", &config).0, 201);
    assert_eq!(worker.call("GET", "/connectors/copy/config", &Value::Null).1, config);
    worker.wait_for_log("ignored: the sink sizes its own batches");
    assert!(!worker.log().contains("hunter2"));
}
