//! `check` and `resources`.

use serde_json::{Value, json};
use shardgate_kinesis_fake::{Call, Fault, STREAM};
use shardgate_test_rig::{Acl, Mood, PASSWORD, Postgres, Registry, Rig, S3, Secured};

use crate::{PROGRAM, rig};

/// The failures that `check` reports.
fn failures(rig: &Rig) -> Vec<String> {
    let printed = rig.tool("check", &["--json"]);
    let report: Value =
        serde_json::from_str(&printed.stdout).unwrap_or_else(|_| panic!("{printed:?}"));
    let failed =
        report["checks"].as_array().unwrap().iter().filter(|check| check["verdict"] == "failed");
    let failed: Vec<_> = failed
        .map(|check| {
            format!("{}: {}", check["action"].as_str().unwrap(), check["remark"].as_str().unwrap())
        })
        .collect();
    assert_eq!(printed.code, i32::from(!failed.is_empty()));
    failed
}

#[track_caller]
fn expect_failures(rig: &Rig, parts: &[&str]) {
    let found = failures(rig);
    assert!(
        found.len() == parts.len()
            && found.iter().zip(parts).all(|(found, part)| found.contains(part)),
        "{found:#?}"
    );
}

#[test]
fn the_acls_that_resources_prints_pass_the_check_and_run_the_pipeline() {
    let (kafka, secured) = Secured::start();
    let mut rig = Rig::new(PROGRAM, kafka, 1).clustered();
    rig.sink(json!({ "brokers": secured.sasl_plaintext, "auth": { "type": "scram_sha_512", "username": "app", "password": PASSWORD } }));
    rig.keep_dead_letters();
    let needs = rig.tool("resources", &["--json"]).json();
    let grant = |wanted: &dyn Fn(&str) -> bool| {
        for acl in needs["acls"].as_array().unwrap() {
            let name = acl["name"].as_str().unwrap();
            for operation in acl["operations"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(Value::as_str)
                .filter(|operation| wanted(operation))
            {
                secured.grant(
                    match (
                        acl["resource_type"].as_str().unwrap(),
                        acl["pattern_type"].as_str().unwrap(),
                        operation,
                    ) {
                        ("Topic", "literal", "Read") => Acl::ReadTopic(name),
                        ("Topic", "literal", "Write") => Acl::WriteTopic(name),
                        ("Topic", "literal", "Create") => Acl::CreateTopic(name),
                        ("Topic", "literal", "Alter") => Acl::AlterTopic(name),
                        ("Topic", "literal", "Describe") => Acl::DescribeTopic(name),
                        ("Topic", "literal", "DescribeConfigs") => Acl::DescribeConfigs(name),
                        ("Group", "literal", "Read") => Acl::ReadGroup(name),
                        ("TransactionalId", "prefixed", "Write") => {
                            Acl::WriteTransactionalIds(name)
                        }
                        other => panic!("{other:?}"),
                    },
                );
            }
        }
    };
    let denied = failures(&rig);
    assert!(
        denied.len() == 8 && denied.iter().all(|failure| failure.contains("denied. Grant")),
        "{denied:#?}"
    );

    // With Read, the topic can be described, so only its list of rights tells.
    rig.kafka.create_topic(&rig.checkpoint_topic(), 1, &[("cleanup.policy", "delete")]);
    grant(&|operation| operation == "Read");
    let denied = failures(&rig).join("\n");
    assert!(
        denied.contains(&format!("Write on Topic {}", rig.checkpoint_topic()))
            && denied.contains("Create on Topic"),
        "{denied}"
    );
    grant(&|operation| operation != "Read");
    expect_failures(&rig, &["Set cleanup.policy=compact"]);
    rig.kafka.configure_topic(&rig.checkpoint_topic(), &[("cleanup.policy", "compact")]);
    expect_failures(&rig, &[]);
    assert_eq!(
        (rig.topics(), rig.kafka.committed_offsets(&rig.checkpoint_topic(), 1)),
        (vec![rig.checkpoint_topic()], 0)
    );

    rig.put(10);
    let worker = rig.start();
    rig.wait_for_all();
    expect_failures(&rig, &[]);
    assert!(!worker.log().contains("ACL") && worker.metric("task_restarts_total") == 0.0);
    let mut named: Vec<_> = needs["topics"]
        .as_array()
        .unwrap()
        .iter()
        .map(|topic| topic["name"].as_str().unwrap())
        .collect();
    let mut made = rig.topics();
    named.sort();
    made.sort();
    assert_eq!(made, named);
}

#[test]
fn check_tries_each_call_to_kinesis_and_changes_nothing_there() {
    let mut rig = rig(1);
    rig.source(json!({ "mode": "fan_out", "consumer_name": "app", "start": "stored" }));
    rig.pipeline["sink"] =
        json!({ "type": "kinesis", "stream": STREAM, "endpoint": rig.kinesis.endpoint() });
    rig.pipeline["checkpoints"] = json!({ "path": "store" });
    rig.tool("check", &[]).expect(0, &["warning  the consumer app", "offsets import"]);
    assert_eq!(rig.kinesis.stream(|stream| stream.consumer_arns().len()), 0);
    rig.kinesis.stream(|stream| stream.register("app"));
    for call in [
        Call::ListShards,
        Call::DescribeStreamSummary,
        Call::DescribeStreamConsumer,
        Call::SubscribeToShard,
        Call::PutRecords,
        Call::GetShardIterator,
        Call::GetRecords,
    ] {
        if call == Call::GetShardIterator {
            rig.source(json!({ "mode": null, "consumer_name": null }));
        }
        rig.kinesis.inject(call, None, Fault::Exception("AccessDeniedException"), 1);
        expect_failures(&rig, &[&format!("Allow `kinesis:{call:?}`")]);
    }
    assert!(
        rig.kinesis.stream(|stream| stream.contents().is_empty())
            && !rig.folder().join("store").exists()
    );
}

#[test]
fn check_tries_the_rights_in_postgres() {
    let (postgres, mut rig) = (Postgres::started(), rig(1));
    postgres.query("CREATE TABLE t (id int PRIMARY KEY); CREATE ROLE app LOGIN; GRANT INSERT ON t TO app; REVOKE ALL ON SCHEMA public FROM PUBLIC; GRANT USAGE ON SCHEMA public TO app");
    let url = format!("postgres://app@127.0.0.1:{}/postgres", postgres.port);
    rig.pipeline["sink"] =
        json!({ "type": "postgres", "url": url, "table": "t", "mode": "upsert", "key": ["id"] });
    expect_failures(
        &rig,
        &["Grant SELECT, UPDATE, DELETE on it to app", "Grant CREATE", "Grant CREATE"],
    );
    postgres.query("GRANT ALL ON t TO app; GRANT CREATE ON SCHEMA public TO app");
    expect_failures(&rig, &[]);
    rig.sink(json!({ "key": ["other"] }));
    expect_failures(&rig, &["has no column"]);
    assert_eq!(postgres.count("pg_tables WHERE schemaname = 'public'"), 1);
}

#[test]
fn check_tries_the_bucket_the_registry_and_a_kafka_source() {
    let (s3, registry, mut rig) = (S3::start(), Registry::start(), rig(1));
    let topic = rig.read_from_kafka(&shardgate_test_rig::Kafka::shared(), 1);
    rig.pipeline["sink"] = s3.sink("s3://missing/out");
    rig.pipeline["transforms"] = json!([{ "type": "encode", "registry": registry.url }]);
    expect_failures(&rig, &[&format!("{topic}-value"), "the bucket does not exist"]);
    rig.pipeline["sink"] = s3.sink("s3://lake/out");
    registry.register(&format!("{topic}-value"), &json!("string"));
    expect_failures(&rig, &[]);
    assert_eq!((s3.list(""), rig.topics()), (vec![], vec![topic]));
    assert!(!s3.call("GET", "/lake?uploads", "").text.contains("<Upload>"));

    registry.set(Mood::Refusing(401, "{}"));
    rig.source(json!({ "topics": ["no-such-topic"] }));
    expect_failures(&rig, &["no-such-topic: it does not exist", "registry.auth"]);
    rig.source(json!({ "brokers": format!("127.0.0.1:{}", shardgate_test_rig::free_port()) }));
    rig.tool("check", &[]).expect(1, &["FAILED   reach Kafka", "Connection refused"]);
}
