//! Every built-in connector passes the suite that authors get.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use flate2::write::GzEncoder;
use rdkafka::producer::Producer;
use serde_json::{Value, json};
use shardgate_api::{Context, Header, Record, Registry, Role};
use shardgate_connector_file::{FileSinkConfig, FileSourceConfig};
use shardgate_connector_kafka::{KafkaSinkConfig, KafkaSourceConfig};
use shardgate_connector_kinesis::{KinesisSinkConfig, KinesisSourceConfig};
use shardgate_folder::FolderStore;
use shardgate_kinesis_fake::{AWS_ENV, Call, Fault as KinesisFault};
use shardgate_test_rig::{IcebergCatalog, Isolation, Kafka, Postgres, Respond, S3, Webhook};
use shardgate_testkit::{
    Failure, Fault, check_sink, check_sink_faults, check_sink_restore, check_source, check_store,
    check_store_restore, check_transform,
};
use tempfile::TempDir;

use crate::local::text_below;
use crate::modes::{Mode, in_both_modes};
use crate::rig;

type Checked = Result<(), Failure>;

fn registry() -> Registry {
    for (name, value) in AWS_ENV.into_iter().filter(|(name, _)| name.starts_with("AWS_")) {
        assert_eq!(std::env::var(name).as_deref(), Ok(value), "{name}: use tests/run");
    }
    shardgate_formats::register(shardgate_transforms::register(Registry::default()))
        .source::<FileSourceConfig>()
        .source::<KafkaSourceConfig>()
        .source::<KinesisSourceConfig>()
        .source::<shardgate_connector_generate::GenerateConfig>()
        .sink::<FileSinkConfig>()
        .sink::<shardgate_connector_iceberg::IcebergSinkConfig>()
        .sink::<shardgate_connector_http::HttpSinkConfig>()
        .sink::<KinesisSinkConfig>()
        .sink::<shardgate_connector_s3::S3SinkConfig>()
        .sink::<shardgate_connector_stdout::StdoutConfig>()
        .transactional_sink::<KafkaSinkConfig>()
        .transactional_sink::<shardgate_connector_postgres::PostgresSinkConfig>()
}

in_both_modes!(the_kinesis_source,);

fn the_kinesis_source(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.put(2);
    rig.put_aggregate(&["a"; 3]);
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(2);
    check_source(&registry(), rig.pipeline["source"].clone(), 7).unwrap();
}

#[test]
fn the_kafka_source() -> Checked {
    let (mut rig, kafka, patience) = (rig(1), Kafka::shared(), std::time::Duration::from_secs(60));
    let topic = rig.read_from_kafka(&kafka, 2);
    rig.produce(&kafka, &topic, 6);
    kafka.open_transaction(&rig.name, &topic, "a", "aborted").abort_transaction(patience).unwrap();
    kafka
        .open_transaction(&rig.name, &topic, "a", "committed")
        .commit_transaction(patience)
        .unwrap();
    check_source(&registry(), rig.pipeline["source"].clone(), 7)
}

#[test]
fn the_file_source() -> Checked {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("a"), "\u{feff}1\r\n\r\n2\r\n3").unwrap();
    fs::write(folder.path().join("b"), format!("{0}\n{0}\n", "x".repeat(300_000))).unwrap();
    check_source(
        &registry(),
        json!({ "type": "file", "path": folder.path(), "last_line_after": "1ms" }),
        5,
    )
}

#[test]
fn the_generate_source() -> Checked {
    check_source(
        &registry(),
        json!({ "type": "generate", "count": 7, "splits": 2, "rate": 60 }),
        14,
    )
}

#[test]
fn the_kafka_sink() -> Checked {
    let rig = rig(1);
    let visible =
        || rig.read(Isolation::Committed).into_iter().map(|message| message.value).collect();
    check_sink(&registry(), rig.pipeline["sink"].clone(), visible)
}

#[test]
fn the_postgres_sink() -> Checked {
    let postgres = Postgres::started();
    postgres.query("CREATE TABLE kit (arrival bigserial, id int UNIQUE, mark text)");
    let visible = || postgres.query("SELECT mark FROM kit ORDER BY arrival").concat();
    check_sink(
        &registry(),
        json!({ "type": "postgres", "url": postgres.url, "table": "kit" }),
        visible,
    )?;
    postgres.query("TRUNCATE kit");
    check_sink(
        &registry(),
        json!({ "type": "postgres", "url": postgres.url, "table": "kit", "mode": "upsert", "key": ["id"] }),
        visible,
    )
}

#[test]
fn the_s3_sink() -> Checked {
    let (s3, mut read) = (S3::start(), std::collections::BTreeMap::new());
    let visible = || {
        let text = |key: String| read.entry(key).or_insert_with_key(|key| s3.get(key)).clone();
        String::from_utf8(s3.visible().into_iter().flat_map(text).collect()).unwrap()
    };
    check_sink(&registry(), s3.sink("s3://lake/kit"), visible)
}

#[test]
fn the_s3_sink_on_a_folder() -> Checked {
    let folder = TempDir::new().unwrap();
    let section = json!({ "type": "s3", "url": format!("file://{}", folder.path().display()) });
    check_sink(&registry(), section, || text_below(folder.path()))
}

#[test]
fn the_iceberg_sink() -> Checked {
    let catalog = IcebergCatalog::start(None);
    for (table, keys) in
        [("kit.added", json!({})), ("kit.replaced", json!({ "mode": "upsert", "key": ["id"] }))]
    {
        let mut section = catalog.sink(table);
        section.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let visible = || {
            let mut rows = catalog.rows(table);
            rows.sort_by_key(|row| row["id"].as_i64());
            rows.iter().map(Value::to_string).collect()
        };
        check_sink(&registry(), section, visible)?;
    }
    Ok(())
}

#[test]
fn the_kinesis_sink() -> Checked {
    let rig = rig(2);
    let visible = || {
        let contents = rig.kinesis.stream(|stream| stream.contents());
        contents.iter().map(|(_, data)| String::from_utf8_lossy(data)).collect()
    };
    check_sink(&registry(), rig.pipeline["source"].clone(), visible)?;
    check_sink_faults(&registry(), rig.pipeline["source"].clone(), visible, |fault| {
        let fault = match fault {
            Fault::Throttling => KinesisFault::Exception("ProvisionedThroughputExceededException"),
            Fault::PartialFailure => KinesisFault::SomeEntries,
        };
        rig.kinesis.inject(Call::PutRecords, None, fault, 3);
    })
}

#[test]
fn the_http_sink() -> Checked {
    let (server, stored) = (Webhook::start(), Arc::new(Mutex::new(String::new())));
    let respond = |fault: Option<Fault>| {
        let (stored, calls) = (Arc::clone(&stored), AtomicUsize::new(0));
        server.respond(move |request| {
            let text = request.text();
            let (lines, status) = match fault.filter(|_| calls.fetch_add(1, Ordering::SeqCst) < 3) {
                Some(Fault::Throttling) => (0, 429),
                Some(Fault::PartialFailure) => (text.lines().count() / 2, 500),
                None => (usize::MAX, 200),
            };
            stored.lock().unwrap().extend(text.lines().take(lines));
            Respond::Status(status)
        });
    };
    let (section, visible) =
        (json!({ "type": "http", "url": server.url() }), || stored.lock().unwrap().clone());
    respond(None);
    check_sink(&registry(), section.clone(), visible)?;
    check_sink_faults(&registry(), section, visible, |fault| respond(Some(fault)))
}

#[test]
fn the_file_sink() -> Checked {
    let folder = TempDir::new().unwrap();
    check_sink(&registry(), json!({ "type": "file", "path": folder.path().join("out") }), || {
        text_below(folder.path())
    })
}

/// It runs itself again, with its stdout in a folder.
#[test]
fn the_stdout_sink() -> Checked {
    if let Some(folder) = std::env::var_os("STDOUT_FOLDER") {
        return check_sink(&registry(), json!({ "type": "stdout" }), || {
            text_below(folder.as_ref())
        });
    }
    let (folder, mut command) =
        (TempDir::new().unwrap(), Command::new(std::env::current_exe().unwrap()));
    command.args(["--exact", "conformance::the_stdout_sink"]).env("STDOUT_FOLDER", folder.path());
    command.stdout(File::create(folder.path().join("out")).unwrap()).status().unwrap();
    assert!(text_below(folder.path()).contains(" 1 passed;"), "{}", text_below(folder.path()));
    Ok(())
}

#[test]
fn the_folder_store() -> Checked {
    let folder = TempDir::new().unwrap();
    check_store(|context| FolderStore::new(folder.path().to_str().unwrap(), context))
}

#[test]
fn the_folder_store_after_a_restore() -> Checked {
    for is_in_place in [true, false] {
        let folder = TempDir::new().unwrap();
        let file = |context: &Context| {
            folder.path().join(format!("{}.{}.sqlite", context.cluster, context.pipeline))
        };
        check_store_restore(
            |context| FolderStore::new(folder.path().to_str().unwrap(), context),
            |context| fs::read(file(context)).unwrap(),
            |context, backup| {
                if !is_in_place {
                    fs::remove_file(file(context)).unwrap();
                }
                fs::write(file(context), backup).unwrap();
            },
        )?;
    }
    Ok(())
}

#[test]
fn the_postgres_sink_after_a_restore() -> Checked {
    let (postgres, folder) = (Postgres::started(), TempDir::new().unwrap());
    let dump = folder.path().join("dump").display().to_string();
    postgres.query("CREATE TABLE kit (id int, mark text)");
    check_sink_restore(
        &registry(),
        json!({ "type": "postgres", "url": postgres.url, "table": "kit" }),
        |_| assert!(postgres.run_client("pg_dump", &["--format=custom", "--file", &dump])),
        |_, ()| {
            assert!(postgres.run_client("pg_restore", &["--clean", "--single-transaction", &dump]))
        },
    )
}

#[test]
fn the_kafka_store_after_a_restore() -> Checked {
    let rig = rig(1);
    let topic = |context: &Context| format!("{}.{}.checkpoints", context.cluster, context.pipeline);
    check_sink_restore(
        &registry(),
        rig.pipeline["sink"].clone(),
        |context| rig.kafka.back_up(&topic(context)),
        |context, backup| rig.kafka.restore(&topic(context), &backup),
    )
}

#[test]
fn the_transforms() {
    let plain = |id: u32| {
        json!({ "id": id, "at": 1000, "nested": { "a": [1, 2] } }).to_string().into_bytes()
    };
    let gzip = |json: Value| {
        let mut packer = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(json.to_string().as_bytes()).and_then(|()| packer.finish()).unwrap()
    };
    let logs = gzip(json!({
        "messageType": "DATA_MESSAGE", "owner": "1", "logGroup": "g", "logStream": "s", "subscriptionFilters": [],
        "logEvents": [{ "id": "1", "timestamp": 1, "message": "m" }],
    }));
    let change = json!({ "eventName": "INSERT", "tableName": "t", "dynamodb": { "Keys": { "id": { "N": "1" } }, "NewImage": { "id": { "N": "1" } } } });
    let values = [
        plain(1),
        plain(2),
        plain(1),
        logs,
        change.to_string().into_bytes(),
        b"[1,2]".into(),
        plain(3),
    ];
    let samples = values.map(|value| {
        let mut record = Record::new(Some("key".into()), Some(value.into()));
        record.headers.push(Header::new("h".into(), None));
        record.timestamp = Some(1_800_000_000_000);
        record
    });
    let sections = json!([
        { "type": "batch", "max_count": 2, "format": "lines" },
        { "type": "cast", "spec": ["id:string"] },
        { "type": "cloudwatch_logs" },
        { "type": "debezium" },
        { "type": "decode", "format": "json_schema", "schema": "{}" },
        { "type": "decompress" },
        { "type": "dedupe", "by": ".id", "ttl": "1m" },
        { "type": "drop_headers", "headers": ["h"] },
        { "type": "dynamodb" },
        { "type": "encode", "format": "connect_json" },
        { "type": "extract_field", "field": "id" },
        { "type": "extract_new_record_state", "delete_tombstone_handling_mode": "rewrite" },
        { "type": "filter" },
        { "type": "flatten" },
        { "type": "header_from", "fields": ["id"], "headers": ["id"], "operation": "move" },
        { "type": "hoist_field", "field": "all" },
        { "type": "insert_field", "topic_field": "topic", "offset_field": "offset" },
        { "type": "insert_header", "header": "a", "value_literal": "b" },
        { "type": "jq", "value": ".nested.a[]", "key": ".id" },
        { "type": "mask_field", "fields": ["id"] },
        { "type": "regex_router", "regex": "(.*)", "replacement": "a.$1" },
        { "type": "replace_field", "renames": ["id:number"] },
        { "type": "split", "format": "json_array" },
        { "type": "timestamp_converter", "field": "at", "target_type": "string", "format": "yyyy" },
        { "type": "timestamp_router" },
        { "type": "value_to_key", "fields": ["id"] },
    ]);
    let (registry, sections) = (registry(), sections.as_array().unwrap());
    for section in sections {
        check_transform(&registry, section.clone(), &samples)
            .unwrap_or_else(|failure| panic!("{section}: {failure}"));
    }
    let all = registry.types().filter(|(role, _)| *role == Role::Transform).map(|(_, name)| name);
    assert_eq!(
        sections.iter().map(|section| section["type"].as_str().unwrap()).collect::<BTreeSet<_>>(),
        all.collect()
    );
}
