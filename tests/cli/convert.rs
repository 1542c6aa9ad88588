//! `shardgate convert`.

use serde_json::{Value, json};

use crate::{shardgate, validate};

fn convert(config: &Value) -> (i32, String, String) {
    let file = format!("\u{feff}{:#}", json!({ "name": "orders", "config": config }))
        .replace('\n', "\r\n");
    shardgate(&["convert", "c.json"], &[("c.json", file.as_bytes())])
}

#[test]
fn the_printed_pipeline_is_valid_and_notes_each_ignored_key() {
    let (code, stdout, stderr) = convert(&json!({
        "connector.class": "io.confluent.connect.s3.S3SinkConnector", "tasks.max": 2, "topics": "orders",
        "s3.bucket.name": "lake", "format.class": "io.confluent.connect.s3.format.json.JsonFormat", "flush.size": 1000,
        "s3.compression.type": "gzip", "partitioner.class": "io.confluent.connect.storage.partitioner.FieldPartitioner",
        "partition.field.name": "region, shop", "behavior.on.null.values": "ignore", "s3.region": "${env:UNSET:-eu-west-1}",
        "value.converter": "com.amazonaws.services.schemaregistry.kafkaconnect.AWSKafkaAvroConverter",
        "value.converter.region": "eu-west-1", "value.converter.avroRecordType": "GENERIC_RECORD",
    }));
    assert_eq!((code, &*stderr), (0, ""));
    assert!(
        stdout.contains("# flush.size: ignored") && stdout.contains("group_id: connect-orders"),
        "{stdout}"
    );
    assert_eq!(
        serde_yaml::from_str::<Value>(&stdout).unwrap(),
        json!({
            "name": "orders", "tasks": 2,
            "source": { "type": "kafka", "topics": "orders", "brokers": "${KAFKA_BROKERS:-127.0.0.1:9092}" },
            "transforms": [
                { "type": "decode", "id": "value-converter", "format": "avro", "apply_to": "value", "registry": { "type": "glue", "region": "eu-west-1" } },
                { "type": "filter", "when": { "type": "record_is_tombstone" } },
            ],
            "sink": {
                "type": "s3", "url": "s3://lake/topics", "region": "${env:UNSET:-eu-west-1}", "format": "jsonl", "compression": "gzip",
                "path": "{topic}/region={field:region}/shop={field:shop}",
            },
        })
    );
    assert_eq!(validate(&stdout).0, 0, "{}", validate(&stdout).2);
}

#[test]
fn a_key_that_changes_the_output_is_refused_with_its_alternative() {
    let (code, stdout, stderr) = convert(&json!({
        "connector.class": "io.confluent.connect.s3.S3SinkConnector", "topics": "orders", "s3.bucket.name": "lake",
        "format.class": "io.confluent.connect.s3.format.avro.AvroFormat", "aws.secret.access.key": "hunter2",
        "partitioner.class": "io.confluent.connect.storage.partitioner.TimeBasedPartitioner", "path.format": "YYYY/MM/dd/HH/mm",
        "partition.duration.ms": "600000", "timezone": "Mars/Olympus", "s3.region": "${file:/nowhere:region}",
    }));
    assert_eq!((code, &*stdout, stderr.lines().count()), (2, "", 4), "{stderr}");
    for part in [
        "format.class: expected",
        "aws.secret.access.key: the sink uses",
        "partition.duration.ms: must divide",
        "timezone: expected",
    ] {
        assert!(stderr.contains(part) && !stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn a_key_whose_meaning_would_change_is_refused() {
    let (code, _, stderr) = convert(&json!({
        "connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector", "topics": "orders",
        "connection.url": "jdbc:postgresql://db/shop", "insert.mode": "upsert", "primary.key.mode": "record_value",
        "consumer.override.auto.offset.reset": "latest", "collection.name.format": "${topic}_${source.table}",
    }));
    assert_eq!((code, stderr.lines().count()), (2, 3), "{stderr}");
    for part in
        ["primary.key.fields: is required", "reset: `latest` would skip", "format: expected"]
    {
        assert!(stderr.contains(part), "{stderr}");
    }
}

/// Converts a sink's config that reads the topic `orders`, and returns the valid pipeline's `sink`.
fn converted_sink(mut config: Value) -> Value {
    config["topics"] = json!("orders");
    let (code, stdout, stderr) = convert(&config);
    assert_eq!((code, &*stderr), (0, ""));
    assert_eq!(validate(&stdout).0, 0, "{}", validate(&stdout).2);
    serde_yaml::from_str::<Value>(&stdout).unwrap()["sink"].take()
}

#[test]
fn iceberg_s_own_sink_converts() {
    let sink = converted_sink(json!({
        "connector.class": "org.apache.iceberg.connect.IcebergSinkConnector", "iceberg.tables": "shop.orders",
        "iceberg.catalog.type": "rest", "iceberg.catalog.uri": "https://catalog.example", "iceberg.catalog.warehouse": "lake",
        "iceberg.catalog.credential": "app:${env:PATH}", "iceberg.control.commit.interval-ms": "120000",
        "iceberg.tables.auto-create-enabled": "true", "iceberg.tables.evolve-schema-enabled": "true",
        "iceberg.tables.default-partition-by": "day(at), bucket(id, 16)",
        "iceberg.tables.auto-create-props.write.parquet.compression-codec": "snappy",
    }));
    let auth = json!({
        "client_id": "app", "client_secret": "${env:PATH}", "scope": "catalog", "token_endpoint": "https://catalog.example/v1/oauth/tokens",
    });
    assert_eq!(
        sink,
        json!({
            "type": "iceberg", "table": "shop.orders", "create_table": true, "evolve": true,
            "catalog": { "url": "https://catalog.example", "warehouse": "lake", "auth": auth },
            "partition_by": ["day(at)", "bucket(id, 16)"], "properties": { "write.parquet.compression-codec": "snappy" },
        })
    );
}

#[test]
fn confluent_s_http_and_elasticsearch_sinks_convert() {
    let http = converted_sink(json!({
        "connector.class": "io.confluent.connect.http.HttpSinkConnector", "http.api.url": "https://hooks.example/${topic}",
        "headers": "X-Source:kafka|Accept:text/plain", "request.body.format": "json", "batch.max.size": "50",
        "auth.type": "BASIC", "connection.user": "me", "connection.password": "${env:PATH}", "max.retries": "3",
        "confluent.topic.bootstrap.servers": "kafka:9092", "reporter.bootstrap.servers": "kafka:9092",
    }));
    assert_eq!(
        http,
        json!({
            "type": "http", "url": "https://hooks.example/{topic}", "headers": { "X-Source": "kafka", "Accept": "text/plain" },
            "format": "json_array", "batch": { "max_records": 50 }, "auth": { "type": "basic", "username": "me", "password": "${env:PATH}" },
        })
    );
    let search = converted_sink(json!({
        "connector.class": "io.confluent.connect.elasticsearch.ElasticsearchSinkConnector", "connection.url": "https://search.example:9200",
        "key.ignore": "false", "schema.ignore": "true", "behavior.on.null.values": "delete", "type.name": "_doc", "linger.ms": "100",
    }));
    assert_eq!(
        search,
        json!({ "type": "opensearch", "url": "https://search.example:9200", "index": "{topic}", "mode": "upsert", "batch": { "linger": "100ms" } })
    );
}
