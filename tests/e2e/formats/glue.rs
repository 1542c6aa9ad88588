//! AWS Glue Schema Registry, on moto.

use std::process::Command;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Kafka, S3, fetch_jars};

use super::{FOLDER, note_schema, peer};
use crate::rig;

const SERDE: &str = "software.amazon.glue:schema-registry-serde:1.1.25";
const NOTE: &str = r#"{"text":"a","id":9007199254740993}"#;

fn start_glue() -> (S3, Value) {
    let moto = S3::start();
    moto.call_json("AWSGlue.CreateRegistry", &json!({ "RegistryName": "shop" }));
    let registry = json!({ "type": "glue", "name": "shop", "endpoint": moto.endpoint() });
    (moto, registry)
}

fn glue_peer(moto: &S3, command: &str, records: &[Vec<u8>]) -> Vec<String> {
    let mut java = Command::new("java");
    java.args([
        "-XX:TieredStopAtLevel=1",
        "-cp",
        &fetch_jars(SERDE),
        &format!("{FOLDER}/java/GluePeer.java"),
    ]);
    java.args([&moto.endpoint(), command]);
    java.args(
        records
            .iter()
            .map(|record| record.iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
    );
    let output = java.envs(shardgate_kinesis_fake::AWS_ENV).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}

#[test]
fn what_glue_s_serializer_writes_is_decoded_and_its_deserializer_reads_what_is_encoded() {
    let ((moto, registry), kafka) = (start_glue(), Kafka::shared());
    let from_hex = |hex: &String| {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    };
    let theirs: Vec<Vec<u8>> = glue_peer(&moto, "write", &[]).iter().map(from_hex).collect();
    let mut decoding = rig(1);
    let topic = decoding.read_from_kafka(&kafka, 1);
    kafka.send(theirs.iter().map(|record| BaseRecord::<(), _>::to(&topic).payload(record)));
    decoding.pipeline["transforms"] = json!([{ "type": "decode", "registry": registry }]);
    let _worker = decoding.start();
    let mut tail = decoding.tail(Isolation::Committed);
    assert_eq!(
        tail.wait_for(6).iter().map(|message| &*message.value).collect::<Vec<_>>(),
        [NOTE; 6]
    );

    let mut encoding = rig(1);
    let mut compressing = registry.clone();
    compressing["compression"] = json!("zlib");
    let mut steps = Vec::new();
    for (format, name) in [("avro", "AVRO"), ("protobuf", "PROTOBUF"), ("json_schema", "JSON")] {
        let mut latest = json!({ "registry": registry, "subject": format!("theirs-{name}") });
        latest["message"] = json!((format == "protobuf").then_some("Note"));
        steps.extend([latest, json!({ "registry": compressing, "subject": format!("ours-{name}"), "format": format, "derive": true })]);
    }
    for (index, step) in steps.iter_mut().enumerate() {
        (step["type"], step["when"]) = (json!("encode"), json!(format!("$key == \"{index}\"")));
        encoding.kinesis.stream(|stream| stream.put(&index.to_string(), NOTE.as_bytes()));
    }
    encoding.pipeline["transforms"] = steps.into();
    encoding.sink(json!({ "partitions": 1 }));
    encoding.start().wait_for_metric("records_committed_total", 6);
    let ours = kafka.read_bytes(&encoding.name, Isolation::Committed);
    assert_eq!(ours.iter().map(|record| record[1]).collect::<Vec<_>>(), [0, 5, 0, 5, 0, 5]);
    let expected =
        [r#"{"text": "a", "id": 9007199254740993}"#, r#"text: "a" id: 9007199254740993"#, NOTE];
    assert_eq!(glue_peer(&moto, "read", &ours), expected.map(|line| [line; 2]).concat());
}

#[test]
fn parquet_takes_its_columns_from_glue_and_an_unknown_version_rejects_its_record() {
    let ((moto, registry), mut rig) = (start_glue(), rig(1));
    let created = moto.call_json(
        "AWSGlue.CreateSchema",
        &json!({
            "RegistryId": { "RegistryName": "shop" }, "SchemaName": "orders", "DataFormat": "AVRO",
            "Compatibility": "BACKWARD", "SchemaDefinition": note_schema(&[]).to_string(),
        }),
    );
    let id =
        u128::from_str_radix(&created["SchemaVersionId"].as_str().unwrap().replace('-', ""), 16)
            .unwrap();
    for id in [id ^ 1, id] {
        rig.kinesis.stream(|stream| {
            stream.put("key", [&[3, 0][..], &id.to_be_bytes(), b"\x02a"].concat())
        });
    }
    rig.pipeline["transforms"] = json!([{ "type": "decode", "registry": registry }]);
    rig.pipeline["sink"] = moto.sink("s3://lake/out");
    rig.sink(json!({ "format": "parquet", "parquet": { "registry": registry }, "roll": { "age": "200ms" } }));
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    let letters = rig.keep_dead_letters();
    rig.tool("resources", &[]).expect(0, &["glue:GetSchemaVersion", "schema/shop/*"]);
    rig.tool("check", &[]).expect(0, &[]);

    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    worker.stop();
    let file = rig.folder().join("notes.parquet");
    std::fs::write(&file, moto.get(&moto.visible()[0])).unwrap();
    assert_eq!(peer(["rows".as_ref(), file.as_os_str()]), [r#"["SNAPPY", [{"text": "a"}]]"#]);
    let letter = &rig.kafka.read(&letters, Isolation::Committed)[0];
    assert!(letter.header("__connect.errors.exception.message").unwrap().contains("does not know"));
}
