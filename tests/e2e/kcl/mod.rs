//! From the real KCL and back, by the commands of the manual. moto is DynamoDB.

mod application;
mod stream;

use std::fs;

use serde_json::{Value, json};
use shardgate_kinesis_fake::Shard;
use shardgate_test_rig::{Isolation, Kafka, Running, S3, free_port};

use self::application::Application;
use self::stream::Stream;
use crate::cutover::lease;
use crate::incidents::shell;
use crate::manual::blocks;
use crate::rig;

/// `aws dynamodb` passes DynamoDB's JSON through unchanged, so curl can stand in for it.
/// `shardgate run` replaces the shell, so that the test can stop the worker.
const PREAMBLE: &str = r#"
    aws() {
      local call body
      case $2 in
        scan) call=Scan body='"ConsistentRead": true' ;;
        put-item) call=PutItem body="\"Item\": $6" ;;
        delete-item) call=DeleteItem body="\"Key\": $6" ;;
      esac
      curl --silent --show-error --fail-with-body --noproxy '*' "$DYNAMODB" \
        --header "X-Amz-Target: DynamoDB_20120810.$call" --header 'Content-Type: application/x-amz-json-1.0' \
        --header 'Authorization: AWS4-HMAC-SHA256 Credential=fake/20260101/us-east-1/dynamodb/aws4_request, SignedHeaders=host, Signature=0' \
        --data "{\"TableName\": \"$4\", $body}"
    }
    shardgate() { if [[ $1 == run ]]; then exec env shardgate "$@"; else command shardgate "$@"; fi; }
"#;

/// The keys of the table's leases, and the keys of its other items.
fn keys(table: &Value) -> [Vec<&str>; 2] {
    [true, false].map(|is_lease| {
        let items = table["Items"].as_array().unwrap().iter();
        let items = items.filter(|item| item["checkpoint"].is_object() == is_lease);
        let mut keys: Vec<_> = items.map(|item| item["leaseKey"]["S"].as_str().unwrap()).collect();
        keys.sort_unstable();
        keys
    })
}

#[test]
fn the_real_kcl_reads_the_aggregates_of_the_sink() {
    let (mut rig, stream, moto) = (rig(1), Stream::create(2), S3::start());
    rig.pipeline["sink"] = rig.pipeline["source"].clone();
    rig.sink(json!({ "endpoint": stream.endpoint(), "aggregate": true }));
    let topic = rig.read_from_kafka(&Kafka::shared(), 1);
    // The application stores a checkpoint for each record, which is slow on moto.
    rig.produce(&Kafka::shared(), &topic, 500);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 500);
    worker.stop();
    assert!(stream.stored_in(0) + stream.stored_in(1) < 250);

    let class_path = Application::compile(rig.folder());
    let mut application =
        Application::start(&class_path, stream.endpoint(), &moto.endpoint(), None);
    application.wait_for(500);
    rig.ledger.assert_values(&application.stop());
}

#[test]
fn no_record_is_missed_or_repeated_from_the_real_kcl_to_a_pipeline_and_back() {
    let (mut rig, stream, moto) = (rig(1), Stream::create(2), S3::start());
    rig.pipeline["name"] = json!("orders");
    rig.source(json!({ "endpoint": stream.endpoint(), "start": "stored", "out_of_range": "drop_aggregate" }));
    let folder = rig.folder().to_owned();
    fs::write(folder.join("orders.yaml"), rig.pipeline.to_string()).unwrap();
    fs::write(folder.join("worker.yaml"), rig.worker_file.to_string()).unwrap();
    let (dynamodb, api) = (moto.endpoint(), format!("127.0.0.1:{}", free_port()));
    let run = |script: &str| {
        let mut command = shell(&format!("{PREAMBLE}{script}"));
        command.envs([
            ("DYNAMODB", &dynamodb),
            ("SHARDGATE_LISTEN", &api),
            ("SHARDGATE_API", &api),
        ]);
        Running::start(command.current_dir(&folder))
    };
    let scan = || run("aws dynamodb scan --table-name my-app").finish().json();
    let [cutover, way_back] = blocks("migrating.md", "## From the KCL").try_into().unwrap();
    let class_path = Application::compile(&folder);

    // The application follows the split of shard 0, and stops inside an aggregate of shard 1.
    stream.put_four(&mut rig.ledger, 0);
    let [_, _, last, _] = stream.put_four(&mut rig.ledger, 1);
    let mut application =
        Application::start(&class_path, stream.endpoint(), &dynamodb, Some(&last));
    application.wait_for(7);
    stream.split(0);
    let [left, right] = [2, 3];
    stream.put_four(&mut rig.ledger, left);
    application.wait_for(11);
    let mut processed = application.stop();
    assert_eq!(processed.len(), 11, "{processed:?}");
    let before = scan();
    let stopped = before["Items"].as_array().unwrap().iter();
    let stopped = stopped.filter(|item| item["leaseKey"]["S"] == Shard::id(1));
    assert_eq!(
        Vec::from_iter(stopped.map(|item| &item["checkpointSubSequenceNumber"]["N"])),
        ["1"]
    );

    // The pipeline takes over, and follows a merge. The last record of each shard is an aggregate.
    stream.put_four(&mut rig.ledger, left);
    stream.put_four(&mut rig.ledger, right);
    stream.merge(right, 1);
    let merged = 4;
    stream.put_four(&mut rig.ledger, merged);
    let worker = run(&cutover);
    rig.tail(Isolation::Committed).wait_for(rig.ledger.count() - processed.len());

    // The way back deletes the lease of a shard that is gone, and keeps that of another stream.
    let expired = lease(99, "SHARD_END", 0);
    let mut foreign = lease(98, "TRIM_HORIZON", 0);
    foreign["streamName"] = json!({ "S": "123456789012:other:1" });
    for item in [&expired, &foreign] {
        run(&format!("aws dynamodb put-item --table-name my-app --item '{item}'")).finish().json();
    }
    run(&way_back).finish().expect(0, &[]);
    worker.process.terminate();
    worker.finish().expect(0, &[]);
    processed.extend(rig.read(Isolation::Committed).into_iter().map(|message| message.value));
    rig.ledger.assert_values(&processed);
    let after = scan();
    let ([leases, others], [_, others_before]) = (keys(&after), keys(&before));
    assert_eq!(leases, [0, 1, left, right, merged, 98].map(Shard::id));
    assert!(!others.is_empty() && others == others_before, "{before}\n{after}");
    let key = json!({ "leaseKey": foreign["leaseKey"] });
    run(&format!("aws dynamodb delete-item --table-name my-app --key '{key}'")).finish().json();

    // The application goes on in both open shards, and follows a further split.
    stream.put_four(&mut rig.ledger, left);
    stream.put_four(&mut rig.ledger, merged);
    stream.split(merged);
    for child in [5, 6] {
        stream.put_four(&mut rig.ledger, child);
    }
    let mut application = Application::start(&class_path, stream.endpoint(), &dynamodb, None);
    application.wait_for(rig.ledger.count() - processed.len());
    processed.extend(application.stop());
    rig.ledger.assert_values(&processed);
}
