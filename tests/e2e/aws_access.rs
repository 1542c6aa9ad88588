//! Reaching Kinesis: credentials, roles, permissions and TLS.

use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault, Role};
use shardgate_test_rig::{TlsFront, wait_until};

use crate::modes::{Mode, in_both_modes};
use crate::rig;

in_both_modes!(
    tls_needs_a_trusted_certificate_and_only_subscriptions_use_http_2,
    a_denied_call_is_named_once_for_all_shards_and_loses_no_position,
    a_role_in_another_account_is_assumed_again_before_it_expires,
);

#[test]
fn a_missing_stream_is_named_and_awaited() {
    let mut rig = rig(1);
    rig.kinesis.stream(|stream| stream.exists = false);
    let worker = rig.start();
    let error = worker.wait_for_log("ResourceNotFoundException")["error"].to_string();
    assert!(error.contains("the stream orders"), "{error}");
    worker.wait_for_metric("task_restarts_total", 3);
    assert_eq!((worker.get("/healthz").0, worker.get("/readyz").0), (200, 503));

    rig.kinesis.stream(|stream| stream.exists = true);
    rig.put(10);
    rig.finish(worker);
}

#[test]
fn a_stream_is_found_by_its_arn_with_credentials_from_a_profile_that_never_reach_the_log() {
    let mut rig = rig(1);
    rig.pipeline["source"]["stream"] = json!(rig.kinesis.stream(|stream| stream.arn()));
    let file = rig.folder().join("credentials");
    let profile =
        "[team]\naws_access_key_id=id\naws_secret_access_key=hunter2\naws_session_token=hunter2\n";
    std::fs::write(&file, profile).unwrap();
    rig.kinesis.add_user("id", "hunter2", "hunter2");
    rig.put(10);

    let worker = rig.start_with(&[
        ("AWS_ACCESS_KEY_ID", ""),
        ("AWS_SECRET_ACCESS_KEY", ""),
        ("AWS_PROFILE", "team"),
        ("AWS_SHARED_CREDENTIALS_FILE", file.to_str().unwrap()),
        ("RUST_LOG", "trace"),
    ]);
    rig.wait_for_all();
    assert!(!worker.log().contains("hunter2"));
    rig.finish(worker);
}

fn tls_needs_a_trusted_certificate_and_only_subscriptions_use_http_2(mode: Mode) {
    let mut rig = mode.rig(1);
    let front = TlsFront::start(&rig.kinesis.endpoint(), rig.folder());
    rig.pipeline["source"]["endpoint"] = json!(front.endpoint);
    rig.put(10);
    rig.start().wait_for_log("invalid peer certificate");

    let worker = rig.start_with(&[("SSL_CERT_FILE", front.certificate.to_str().unwrap())]);
    rig.finish(worker);
    assert_eq!(rig.kinesis.http2_calls(), rig.kinesis.calls(Call::SubscribeToShard, None));
}

#[test]
fn wrong_credentials_are_named_without_the_secret() {
    let mut rig = rig(1);
    rig.put(10);
    let worker =
        rig.start_with(&[("AWS_ACCESS_KEY_ID", "wrong"), ("AWS_SECRET_ACCESS_KEY", "hunter2")]);
    assert!(
        worker.wait_for_error("UnrecognizedClientException").ends_with("Check the AWS credentials")
    );
    assert!(!worker.log().contains("hunter2"));
    worker.stop();
    let worker = rig.start();
    rig.finish(worker);
}

fn a_denied_call_is_named_once_for_all_shards_and_loses_no_position(mode: Mode) {
    let mut rig = mode.rig(8);
    rig.put(100);
    let worker = rig.start();
    rig.finish(worker);

    rig.put(100);
    rig.kinesis.inject(mode.open(), None, Fault::Exception("AccessDeniedException"), usize::MAX);
    let worker = rig.start();
    worker.wait_for_metric("source_errors_total", 24);
    let error = worker.wait_for_error("AccessDeniedException");
    assert!(error.contains(&format!("Allow `kinesis:{:?}`", mode.open())), "{error}");
    assert_eq!(worker.log().matches("WARN").count(), 1, "{}", worker.log());
    rig.kinesis.clear_faults();
    rig.finish(worker);
}

fn a_role_in_another_account_is_assumed_again_before_it_expires(mode: Mode) {
    const ROLE: &str = "arn:aws:iam::222222222222:role/reader";
    let mut rig = mode.rig(1);
    let theirs = rig.kinesis.add_stream("222222222222", "orders", 1);
    let life = Duration::from_secs(14);
    rig.kinesis.add_role(Role { arn: ROLE.into(), external_id: Some("hunter2".into()), life });
    rig.kinesis.stream(|stream| stream.put("ours", &b"of the same name, and not wanted"[..]));
    rig.put_in(theirs, 0, 10);

    rig.source(json!({ "assume_role": { "arn": ROLE, "external_id": "hunter2-wrong" } }));
    let worker = rig.start();
    let error = worker.wait_for_error("sts:AssumeRole");
    assert!(
        error.contains(&format!("cannot assume the role {ROLE}"))
            && !worker.log().contains("hunter2"),
        "{error}"
    );
    worker.stop();

    rig.source(json!({ "assume_role": { "arn": ROLE, "external_id": "hunter2" } }));
    let worker = rig.start_with(&[("RUST_LOG", "trace")]);
    rig.wait_for_all();
    let (assumed, since) = (rig.kinesis.calls(Call::AssumeRole, None), Instant::now());
    wait_until("the first credentials have expired", || since.elapsed() > life);
    rig.kinesis.age_iterators(Duration::from_secs(301));
    rig.put_in(theirs, 0, 10);
    rig.wait_for_all();
    assert!(rig.kinesis.calls(Call::AssumeRole, None) > assumed);
    assert_eq!(rig.kinesis.refusals("ExpiredTokenException"), 0);
    let log = worker.log();
    assert!(
        !["hunter2", "secret-of", "session-token-of"].iter().any(|secret| log.contains(secret))
    );
    rig.finish(worker);
}
