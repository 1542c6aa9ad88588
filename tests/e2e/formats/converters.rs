//! Kafka Connect's converters, in flat configs.

use std::process::Command;

use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Kafka, Mood, Registry, Worker, wait_until};

use super::{FOLDER, note, note_schema};
use crate::rig;

const AVRO: &str = "io.confluent.connect.avro.AvroConverter";
const JSON: &str = "org.apache.kafka.connect.json.JsonConverter";

fn create(worker: &Worker, name: &str, common: &Value, mut config: Value) -> (u16, Value) {
    config.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
    worker.call("PUT", &format!("/connectors/{name}/config"), &config)
}

#[test]
fn a_source_s_converters_encode_after_its_transforms_and_a_sink_s_decode_before() {
    let (registry, mut rig) = (Registry::start(), rig(1).clustered());
    let source = rig.without_files();
    let id = registry.register(&format!("{}-value", rig.name), &note_schema(&[]));
    registry.register(&format!("{}-key", rig.name), &json!("long"));
    registry.set(Mood::Guarded("Basic YXBwOmh1bnRlcjI="));
    rig.kinesis.stream(|stream| stream.put("17", &br#"{"words":"a"}"#[..]));
    rig.worker_file["api"]["allowed_variables"] = json!(["LOGIN"]);
    let worker = rig.start_with(&[("LOGIN", "app:hunter2")]);
    worker.wait_until_ready();

    let converting = |renames| {
        let mut config = json!({ "transforms": "a", "transforms.a.type": "replace_field", "transforms.a.renames": renames });
        for part in ["key.converter", "value.converter"] {
            config[part] = json!(AVRO);
            config[format!("{part}.schema.registry.url")] = json!(registry.url);
            config[format!("{part}.basic.auth.credentials.source")] = json!("USER_INFO");
            config[format!("{part}.basic.auth.user.info")] = json!("${LOGIN}");
        }
        config
    };
    let (code, reply) = create(&worker, "in", &source, converting("words:text"));
    assert_eq!(code, 201, "{reply}");
    wait_until("the topic exists", || worker.status("in")["tasks"][0]["state"] == "RUNNING");
    assert_eq!(
        rig.tail(Isolation::Committed).wait_for(1)[0].value,
        String::from_utf8_lossy(&note(id, "a"))
    );

    let sink = json!({ "connector.class": "StdoutSink", "topics": rig.name, "format": "envelope" });
    let (code, reply) = create(&worker, "out", &sink, converting("text:line"));
    assert_eq!(code, 201, "{reply}");
    wait_until("the record is printed", || worker.stdout().ends_with('\n'));
    let printed: Value = serde_json::from_str(&worker.stdout()).unwrap();
    assert_eq!([&printed["key"], &printed["value"]], [&json!("17"), &json!({ "line": "a" })]);

    for (config, cause) in [
        (json!({ "value.converter": AVRO }), "needs a `schema.registry.url`"),
        (json!({ "value.converter": "com.example.Own" }), "expected Kafka's ByteArrayConverter"),
        (json!({ "value.converter": JSON, "value.converter.shemas.enable": "false" }), "shemas"),
    ] {
        let (code, reply) = create(&worker, "bad", &source, config);
        let message = reply["message"].as_str().unwrap();
        assert!(
            code == 400 && message.contains("value.converter") && message.contains(cause),
            "{reply}"
        );
    }
}

#[test]
fn json_converter_s_envelope_agrees_with_kafka_connect_s() {
    let (kafka, mut rig) = (Kafka::shared(), rig(1).clustered());
    let source = rig.without_files();
    let value = br#"{"id":9007199254740993,"to":{"city":"a"},"sizes":[1,2.5,null],"gift":true}"#;
    rig.kinesis.stream(|stream| stream.put("key", &value[..]));
    let (worker, theirs) = (rig.start(), format!("{}.theirs", rig.name));
    worker.wait_until_ready();
    assert_eq!(create(&worker, "in", &source, json!({ "value.converter": JSON })).0, 201);
    let ours = rig.tail(Isolation::Committed).wait_for(1)[0].value.clone();

    let jars = format!("{}/connect/*", std::env::var("SHARDGATE_SERVERS").unwrap());
    let arguments = ["-cp", &jars, &format!("{FOLDER}/Converted.java"), &ours];
    let java = Command::new("java").args(arguments).output().unwrap();
    assert!(java.status.success(), "{}", String::from_utf8_lossy(&java.stderr));
    let (envelope, read) = str::from_utf8(&java.stdout).unwrap().trim().split_once('\n').unwrap();
    assert_eq!(
        read,
        "Struct{id=9007199254740993,to=Struct{city=a},sizes=[1.0, 2.5, null],gift=true}"
    );

    kafka.create_topic(&theirs, 1, &[]);
    kafka.produce(&theirs, "key", envelope);
    let sink = json!({ "connector.class": "StdoutSink", "topics": theirs, "format": "raw" });
    assert_eq!(create(&worker, "out", &sink, json!({ "value.converter": JSON })).0, 201);
    wait_until("the record is printed", || worker.stdout().ends_with('\n'));
    assert_eq!(
        worker.stdout().trim(),
        r#"{"id":9007199254740993,"total":-12345678901234567890.10,"at":"2026-01-31T08:00:00.123Z","days":["1970-01-02"],"token":"AP8=","note":null}"#
    );
}
