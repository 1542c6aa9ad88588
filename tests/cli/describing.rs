//! The commands that describe Shardgate and its pipelines: `init`, `list`, `schema`, `resources` and `completions`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::{GOOD, shardgate, validate};

fn json_of(arguments: &[&str], files: &[(&str, &[u8])]) -> Value {
    let (_, stdout, stderr) = shardgate(arguments, files);
    serde_json::from_str(&stdout).unwrap_or_else(|_| panic!("{stdout}{stderr}"))
}

fn types(role: &str) -> Vec<String> {
    let all = json_of(&["list", "--json"], &[]);
    all.as_array()
        .unwrap()
        .iter()
        .filter(|each| each["role"] == role)
        .map(|each| each["type"].as_str().unwrap().into())
        .collect()
}

#[test]
fn init_writes_a_valid_pipeline_for_each_source_and_sink_and_overwrites_nothing() {
    for (source, sink) in types("source")
        .iter()
        .flat_map(|source| types("sink").into_iter().map(move |sink| (source, sink)))
    {
        let (_, file, _) = shardgate(&["init", "--source", source, "--sink", &sink], &[]);
        assert_eq!(validate(&file).2, "", "{file}");
    }
    let (_, file, _) = shardgate(&["init"], &[]);
    assert!(
        file.contains("\n  ## Whether KPL aggregates")
            && file.contains("\n  # deaggregate: true\n"),
        "{file}"
    );
    let defaults = file.lines().map(|line| {
        if line.contains(": ") && !line.contains("##") {
            line.replacen("# ", "", 1)
        } else {
            line.into()
        }
    });
    let has_its_section = |line: &String| !line.starts_with("  max_rate");
    assert_eq!(validate(defaults.filter(has_its_section).collect::<Vec<_>>().join("\n")).2, "");
    assert_eq!(shardgate(&["init", "new.yaml"], &[]).0, 0);
    assert_eq!(shardgate(&["init", "old.yaml"], &[("old.yaml", b"mine")]).0, 2);
    assert!(shardgate(&["init", "--sink", "postgre"], &[]).2.contains("did you mean `postgres`"));
}

#[test]
fn the_reference_is_what_the_structs_say() {
    let (_, page, _) = shardgate(&["list", "--markdown"], &[]);
    let stored =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference.md")).unwrap();
    assert!(page == stored, "run: cargo run -- list --markdown >docs/reference.md");
    let unexplained: Vec<_> = page
        .lines()
        .filter(|line| line.ends_with("|  |") || line.ends_with("| Required.  |"))
        .collect();
    assert_eq!(unexplained, [""; 0]);
    assert!(shardgate(&["list"], &[]).1.contains("transform  dedupe"));
    assert!(shardgate(&["list", "Kinesis"], &[]).1.contains("\n  on_data_loss\n"));
}

#[test]
fn the_reference_explains_each_shared_block_once_and_links_to_it() {
    let (_, page, _) = shardgate(&["list", "--markdown"], &[]);
    for (key, title, anchor) in [
        ("checkpoints.tls", "Kafka `tls`", "kafka-tls"),
        ("auth", "Kafka `auth`", "kafka-auth"),
        ("kafka.properties", "Kafka `properties`", "kafka-properties"),
        ("assume_role", "AWS credentials and `assume_role`", "aws-credentials-and-assume_role"),
        ("parquet.registry", "Schema `registry`", "schema-registry"),
        ("references", "Schema `references`", "schema-references"),
    ] {
        assert_eq!(page.matches(&format!("\n## {title}\n")).count(), 1, "{title}");
        let (start, end) = (format!("| `{key}` |"), format!(" See [{title}](#{anchor}). |"));
        assert!(page.lines().any(|row| row.starts_with(&start) && row.ends_with(&end)), "{key}");
    }
    for key in ["key_password", "identity_pool_id", "external_id"] {
        assert_eq!(page.matches(&format!("{key}` |")).count(), 1, "{key}");
    }
}

#[test]
fn the_schema_takes_every_example_and_refuses_errors() {
    let [pipeline, worker] = [&["schema"][..], &["schema", "--worker"]]
        .map(|arguments| jsonschema::validator_for(&json_of(arguments, &[])).unwrap());
    let parse = |text: &str| serde_yaml::from_str::<Value>(text).unwrap();
    for (folder, schema) in [("configs", &pipeline), ("configs/worker", &worker)] {
        let files = fs::read_dir(format!("{}/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        for text in files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()) {
            assert_eq!(
                schema
                    .validate(&parse(&text))
                    .map_err(|error| format!("{}: {error}", error.instance_path())),
                Ok(()),
                "{text}"
            );
        }
    }
    assert!(pipeline.is_valid(&parse(&format!(
        "{}tasks: ${{N}}",
        GOOD.replace("stream: orders", "stream: 2024")
    ))));
    for (old, new) in [
        ("stream:", "straem:"),
        ("kinesis", "kinesys"),
        ("  topic: orders\n", ""),
        ("sink:", "  mode: pushing\nsink:"),
        ("sink:", "transforms: [{ type: jq, valeu: . }]\nsink:"),
    ] {
        assert!(!pipeline.is_valid(&parse(&GOOD.replace(old, new))), "{new}");
    }
}

#[test]
fn resources_gives_each_role_the_least_policy() {
    let file = "\
name: orders
source: { type: kinesis, stream: orders, region: eu-west-1, mode: fan_out, assume_role: { arn: 'arn:aws:iam::111122223333:role/reader' } }
sink: { type: kafka, brokers: 'b-1.a.b.c2.kafka.eu-west-1.amazonaws.com:9098', auth: { type: aws_msk_iam }, topic: 'kinesis.{stream}' }
---
name: lake
source: { type: kafka, brokers: 'kafka:9092', pattern: 'shop\\.eu-?.*' }
sink: { type: s3, url: s3://lake/raw }
";
    let files = [("p.yaml", file.as_bytes()), ("worker.yaml", b"create_topics: false")];
    let needs = json_of(&["resources", "p.yaml", "--json"], &files);
    let actions = |role: usize, resource: &str| {
        let statements = needs["iam"][role]["policy"]["Statement"].as_array().unwrap();
        let found = statements
            .iter()
            .find(|each| each["Resource"].as_array().unwrap().contains(&json!(resource)));
        found.unwrap_or_else(|| panic!("{resource} in {needs:#}"))["Action"].clone()
    };
    assert_eq!(actions(0, "arn:aws:iam::111122223333:role/reader"), json!(["sts:AssumeRole"]));
    assert_eq!(
        actions(0, "arn:aws:s3:::lake/raw/*"),
        json!(["s3:AbortMultipartUpload", "s3:DeleteObject", "s3:GetObject", "s3:PutObject"])
    );
    assert_eq!(
        actions(0, "arn:aws:kafka:eu-west-1:*:topic/*/*/kinesis.*"),
        json!([
            "kafka-cluster:DescribeTopic",
            "kafka-cluster:DescribeTopicDynamicConfiguration",
            "kafka-cluster:WriteData"
        ])
    );
    assert_eq!(
        actions(1, "arn:aws:kinesis:eu-west-1:*:stream/orders/consumer/shardgate.orders:*"),
        json!(["kinesis:DescribeStreamConsumer", "kinesis:SubscribeToShard"])
    );
    let read = json!({ "brokers": "kafka:9092", "resource_type": "Topic", "name": "shop.eu", "pattern_type": "prefixed", "operations": ["DescribeConfigs", "Read"] });
    assert!(
        needs["acls"].as_array().unwrap().contains(&read) && !needs.to_string().contains("Create"),
        "{needs:#}"
    );
    let (_, text, _) = shardgate(&["resources", "p.yaml"], &files);
    assert!(
        text.contains("shardgate.orders.checkpoints  cleanup.policy=compact")
            && text.contains("IAM policy for the worker:\n{"),
        "{text}"
    );
}

#[test]
fn bash_completes_commands_and_flags() {
    let (_, script, _) = shardgate(&["completions", "bash"], &[]);
    let ask = "COMP_WORDS=(shardgate offsets import --dr) COMP_CWORD=3; _shardgate shardgate --dr import; echo \"${COMPREPLY[@]}\"";
    let output = Command::new("bash").args(["-c", &format!("{script}\n{ask}")]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "--dry-run\n");
    assert!(
        ["zsh", "fish", "powershell"]
            .iter()
            .all(|shell| shardgate(&["completions", shell], &[]).1.contains("replay"))
    );
}
