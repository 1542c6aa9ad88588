//! Our transforms beside Kafka Connect's own classes. What those make of each case is given to
//! `shardgate test` as the expected output.

use std::process::Command;

use serde_json::{Map, Value, json};

use crate::PROGRAM;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/connect");

/// The case's class and config as an item of `transforms`.
fn transform(case: &Value) -> Value {
    let class = case["class"].as_str().unwrap();
    let (name, part) = class.split_once('$').unwrap_or((class, "Value"));
    let config = case["config"].as_object().unwrap().iter();
    let mut keys: Map<_, _> = config
        .map(|(key, value)| {
            (key.replace('.', "_"), value.as_str().unwrap().replace("${", "$${").into())
        })
        .collect();
    keys.insert("type".into(), name.trim_start_matches("predicates.").into());
    if part == "Key" {
        keys.insert("apply_to".into(), "key".into());
    }
    if name.starts_with("predicates.") {
        json!({ "type": "filter", "when": keys })
    } else {
        keys.into()
    }
}

#[test]
fn every_transform_and_predicate_agrees_with_kafka_connect_s() {
    let jars = format!("{}/connect/*", std::env::var("SHARDGATE_SERVERS").unwrap());
    let (oracle, cases) = (format!("{FOLDER}/Oracle.java"), format!("{FOLDER}/cases.jsonl"));
    let java = Command::new("java")
        .args(["-Duser.language=en", "-cp", &jars, &oracle, &cases])
        .output()
        .unwrap();
    assert!(java.status.success(), "{}", String::from_utf8_lossy(&java.stderr));
    let (cases, answers) =
        (std::fs::read_to_string(cases).unwrap(), String::from_utf8(java.stdout).unwrap());

    let mut file = String::new();
    for (line, answer) in cases.lines().zip(answers.lines()) {
        let [case, mut answer]: [Value; 2] =
            [line, answer].map(|text| serde_json::from_str(text).unwrap());
        let mut record = case["record"].clone();
        record["timestamp"] = json!(1_769_846_400_123_i64);
        // A header that is not named is not compared.
        for name in record["headers"].as_object().into_iter().flat_map(Map::keys) {
            if let Some(headers) = answer.get_mut("headers").and_then(Value::as_object_mut) {
                headers.entry(name).or_insert(Value::Null);
            }
        }
        // Connect turns these values into others.
        if let Some(reason) = case.get("we_reject") {
            assert!(answer.get("value").is_some(), "{line}");
            answer = json!({ "rejected": if reason == true { &case["config"]["spec"] } else { reason } });
        }
        let output = if answer.is_null() { vec![] } else { vec![answer] };
        let test = json!({ "name": line, "input": [record], "output": output });
        let pipeline = json!({ "transforms": [transform(&case)], "sink": { "topic": "orders" }, "tests": [test] });
        file += &format!("---\n{pipeline}\n");
    }
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, file).unwrap();
    let ours = Command::new(PROGRAM).arg("test").arg(path.path()).output().unwrap();
    let report = String::from_utf8([ours.stdout, ours.stderr].concat()).unwrap();
    let failures: Vec<_> = report.lines().filter(|line| !line.ends_with(": ok")).collect();
    assert!(
        failures == [format!("{} passed, 0 failed", cases.lines().count())],
        "{}",
        failures.join("\n")
    );
}
