//! Signatures, and the IAM policy that `shardgate resources` prints.

use serde_json::Value;
use shardgate_kinesis_fake::{Call, Fault};
use shardgate_test_rig::Rig;

use super::{records_in_stream, write_to_stream};
use crate::modes::Mode;

fn printed_policy(rig: &Rig) -> Value {
    rig.tool("resources", &["--json"]).json()["iam"][0]["policy"].take()
}

#[test]
fn both_modes_and_the_sink_run_under_exactly_the_printed_policy() {
    for mode in [Mode::Polling, Mode::FanOut] {
        let mut rig = mode.rig(1);
        rig.kinesis.enforce_policy(None, &printed_policy(&rig));
        rig.put(10);
        rig.kinesis.stream(|stream| stream.split(0));
        rig.put(10);
        let worker = rig.start();
        rig.finish(worker);
        assert_eq!(rig.kinesis.refusals("AccessDeniedException"), 0);
    }

    let mut rig = crate::rig(1);
    let for_reading = printed_policy(&rig);
    write_to_stream(&mut rig);
    rig.kinesis.enforce_policy(None, &for_reading);
    let worker = rig.start();
    assert!(worker.wait_for_error("AccessDeniedException").contains("Allow `kinesis:PutRecords`"));
    rig.kinesis.enforce_policy(None, &printed_policy(&rig));
    worker.wait_for_metric("records_committed_total", 1);
    assert_eq!(records_in_stream(&rig), 1);
}

#[test]
fn a_sink_that_may_not_use_the_key_is_told_what_a_producer_needs() {
    let mut rig = crate::rig(1);
    write_to_stream(&mut rig);
    rig.kinesis.inject(Call::PutRecords, None, Fault::Exception("KMSAccessDeniedException"), 1);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    assert_eq!(worker.log().matches("Allow `kms:GenerateDataKey`").count(), 1, "{}", worker.log());
    assert_eq!(records_in_stream(&rig), 1);
}

#[test]
fn a_wrong_secret_is_refused_and_named() {
    let mut rig = crate::rig(1);
    let worker = rig.start_with(&[("AWS_SECRET_ACCESS_KEY", "hunter2")]);
    let error = worker.wait_for_error("InvalidSignatureException");
    assert!(error.ends_with("Check the AWS credentials") && !worker.log().contains("hunter2"));
}
