//! Reaching S3: checksums, encryption, endpoints, partitions and permissions.

use std::fs;

use serde_json::{Value, json};
use shardgate_test_rig::{Printed, Rig, Running, S3, free_port, wait_until};

use crate::s3::{into_bucket, noise};
use crate::{PROGRAM, rig};

const KEY: &str = "arn:aws:kms:us-east-1:123456789012:key/1234abcd";

/// Runs `shardgate COMMAND` on the rig's pipeline, with these variables.
pub(crate) fn tool_with(rig: &Rig, command: &[&str], environment: &[(&str, &str)]) -> Printed {
    let [pipeline, worker] = ["pipeline.json", "worker.json"].map(|name| rig.folder().join(name));
    fs::write(&pipeline, rig.pipeline.to_string()).unwrap();
    fs::write(&worker, rig.worker_file.to_string()).unwrap();
    let mut program = std::process::Command::new(PROGRAM);
    program.args(command).arg(pipeline).arg("--config").arg(worker);
    Running::start(program.envs(environment.iter().copied())).finish()
}

/// A pipeline into the bucket that needs no Kafka, so that `check` tries only S3.
pub(crate) fn local_pipeline(s3: &S3) -> Rig {
    let mut rig = rig(1);
    rig.read_from_file("1\n");
    rig.pipeline["sink"] = s3.sink("s3://lake/out");
    rig.pipeline["checkpoints"] = json!({ "path": rig.folder().join("state") });
    rig
}

fn demanded_headers() -> Value {
    json!({
        "x-amz-server-side-encryption": "aws:kms",
        "x-amz-server-side-encryption-aws-kms-key-id": KEY,
        "x-amz-server-side-encryption-bucket-key-enabled": "true",
    })
}

#[test]
fn a_bucket_with_object_lock_takes_the_default_settings() {
    let s3 = S3::start();
    let mut rig = into_bucket(&s3, "1\n", json!({}));
    let worker = rig.start();
    wait_until("the record has arrived or was refused", || {
        s3.text() == "1\n" || worker.log().contains("Object Lock")
    });
    assert_eq!(s3.text(), "1\n", "{}", worker.log());
}

#[test]
fn checksums_can_be_switched_off_and_each_wrong_choice_is_named() {
    let s3 = S3::start();
    let mut rig = local_pipeline(&s3);
    rig.sink(json!({ "checksum": "none" }));
    rig.tool("check", &[]).expect(1, &["Object Lock", "Remove `checksum: none`"]);
    s3.set_rules(json!({ "checksums": "unsupported" }));
    rig.tool("check", &[]).expect(0, &[]);
    rig.sink(json!({ "checksum": null }));
    rig.tool("check", &[]).expect(1, &["set `checksum: none`"]);
    assert!(!s3.call("GET", "/lake?uploads", "").text.contains("<Upload>"));
}

#[test]
fn a_policy_that_demands_a_kms_key_is_named_and_then_met_by_small_and_large_objects() {
    let (s3, lines) = (S3::start(), noise(20));
    s3.set_rules(json!({ "encryption": demanded_headers() }));
    let mut rig = into_bucket(&s3, &lines, json!({ "roll": { "size": "17MiB", "age": "24h" } }));
    let worker = rig.start();
    assert!(worker.wait_for_error("AccessDenied").contains("set `encryption`"));
    worker.kill();

    rig.sink(json!({ "encryption": { "kms_key_id": KEY, "bucket_key": true } }));
    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 20 << 10);
    worker.wait_for_metric("records_committed_total", 16 << 10);
    worker.stop();
    assert!(s3.text() == lines);
    assert_eq!(s3.visible().len(), 2);
    for key in s3.visible() {
        let head = s3.call("HEAD", &format!("/lake/{key}"), "").head;
        assert!(head.contains(&format!("kms-key-id: {KEY}")), "{head}");
    }
}

#[test]
fn check_names_what_to_change_for_each_refusal() {
    let s3 = S3::start();
    let mut rig = local_pipeline(&s3);
    rig.sink(json!({ "encryption": { "kms_key_id": KEY, "bucket_key": true } }));
    for (mut rules, advice) in [
        (json!({ "denied": ["s3:ListBucket"] }), "Allow `s3:ListBucket`"),
        (json!({ "denied": ["s3:GetObject"] }), "Allow `s3:GetObject`"),
        (json!({ "denied": ["s3:PutObject"] }), "Allow `s3:PutObject`"),
        (json!({ "denied": ["s3:AbortMultipartUpload"] }), "Allow `s3:AbortMultipartUpload`"),
        (json!({ "denied": ["kms:GenerateDataKey"] }), "`encryption.kms_key_id`"),
        (json!({ "denied": ["kms:Decrypt"] }), "`encryption.kms_key_id`"),
        (json!({ "access_key": "another" }), "Check the AWS credentials"),
        (json!({ "region": "eu-west-1" }), "Set `region`"),
    ] {
        rules["encryption"] = demanded_headers();
        s3.set_rules(rules);
        rig.tool("check", &[]).expect(1, &[advice]);
    }
    s3.set_rules(json!({ "encryption": demanded_headers() }));
    rig.tool("check", &[]).expect(0, &[]);

    for (kind, header) in [("sse_s3", "AES256"), ("dsse_kms", "aws:kms:dsse")] {
        s3.set_rules(json!({ "encryption": { "x-amz-server-side-encryption": header } }));
        rig.sink(json!({ "encryption": { "type": kind } }));
        rig.tool("check", &[]).expect(0, &[]);
    }
}

#[test]
fn encryption_keys_that_cannot_work_are_refused() {
    let mut rig = rig(1);
    for (url, encryption, message) in [
        ("s3://lake", json!({ "type": "sse_s3", "kms_key_id": KEY }), "uses no KMS key"),
        ("s3://lake", json!({ "kms_key_id": "a key\n" }), "expected a KMS key's ARN"),
        (
            "s3://lake",
            json!({ "type": "dsse_kms", "bucket_key": true }),
            "only for `type: sse_kms`",
        ),
        ("file://./out", json!({}), "a local folder takes no"),
    ] {
        rig.pipeline["sink"] = json!({ "type": "s3", "url": url, "encryption": encryption });
        rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
        rig.tool("validate", &[]).expect(2, &[message]);
    }
}

#[test]
fn the_endpoint_for_s3_in_the_environment_or_the_profile_wins_over_that_for_all_services() {
    let s3 = S3::start();
    let mut rig = local_pipeline(&s3);
    rig.sink(json!({ "endpoint": null }));
    // It answers at once, and not as S3.
    let (right, wrong) = (s3.endpoint(), rig.kinesis.endpoint());
    let config = rig.folder().join("config");
    let profile = format!(
        "[default]\nendpoint_url = {wrong}\nservices = own\n[services own]\ns3 =\n  endpoint_url = {right}\n"
    );
    fs::write(&config, profile).unwrap();
    for environment in [
        &[("AWS_ENDPOINT_URL", &*right)][..],
        &[("AWS_ENDPOINT_URL", &wrong), ("AWS_ENDPOINT_URL_S3", &right)],
        &[("AWS_CONFIG_FILE", config.to_str().unwrap())],
    ] {
        tool_with(&rig, &["check"], environment).expect(0, &[]);
    }

    let with_password = format!("http://user:hunter2@127.0.0.1:{}", free_port());
    let environment = [("AWS_ENDPOINT_URL", &*wrong), ("AWS_ENDPOINT_URL_S3", &with_password)];
    let printed = tool_with(&rig, &["check"], &environment).expect(1, &["AWS_ENDPOINT_URL_S3"]);
    assert!(!format!("{printed:?}").contains("hunter2"));
    rig.sink(json!({ "endpoint": right }));
    tool_with(&rig, &["check"], &environment).expect(0, &[]);
}

#[test]
fn resources_prints_the_kms_key_and_every_arn_in_the_partition_of_the_region() {
    let mut rig = rig(1);
    rig.pipeline["sink"] = json!({ "type": "s3", "url": "s3://lake/out" });
    rig.worker_file["kafka"] =
        json!({ "brokers": rig.kafka.brokers, "auth": { "type": "aws_msk_iam" } });
    let resources = |rig: &Rig, environment: &[(&str, &str)]| {
        tool_with(rig, &["resources", "--json"], environment).json()
    };
    for (region, partition) in
        [("eu-west-1", "aws"), ("cn-north-1", "aws-cn"), ("eusc-de-east-1", "aws-eusc")]
    {
        let policy = resources(&rig, &[("AWS_REGION", region)])["iam"].to_string();
        for service in ["s3", "kinesis", "kafka"] {
            assert!(policy.contains(&format!("arn:{partition}:{service}:")), "{policy}");
        }
        assert_eq!(
            policy.matches("arn:").count(),
            policy.matches(&format!("arn:{partition}:")).count()
        );
    }

    rig.sink(json!({ "region": "us-gov-west-1" }));
    for (id, arn) in [("1234abcd", "arn:aws-us-gov:kms:us-gov-west-1:*:key/1234abcd"), (KEY, KEY)] {
        rig.sink(json!({ "encryption": { "kms_key_id": id } }));
        let actions = ["kms:Decrypt", "kms:GenerateDataKey"];
        let statement = json!({ "Effect": "Allow", "Action": actions, "Resource": [arn] });
        let statements = resources(&rig, &[])["iam"][0]["policy"]["Statement"].take();
        assert!(statements.as_array().unwrap().contains(&statement), "{statements}");
    }
    rig.sink(json!({ "encryption": { "kms_key_id": "alias/lake" } }));
    assert_eq!(resources(&rig, &[])["other"][0]["what"], "the KMS key behind alias/lake");
}
