//! Rate limits, in each form in which Kinesis reports them.

use shardgate_kinesis_fake::{Call, Fault};

use crate::modes::{Mode, in_both_modes};

in_both_modes!(every_throttling_error_is_waited_out_without_replacing_the_reader);

const CODES: [&str; 4] = [
    "ProvisionedThroughputExceededException",
    "ThrottlingException",
    "KMSThrottlingException",
    "LimitExceededException",
];

fn every_throttling_error_is_waited_out_without_replacing_the_reader(mode: Mode) {
    let mut rig = mode.rig(CODES.len());
    for (shard, code) in CODES.into_iter().enumerate() {
        rig.kinesis.inject(mode.open(), Some(shard), Fault::Exception(code), 1);
        rig.kinesis.inject(mode.read(), Some(shard), Fault::Exception(code), 1);
        rig.put_in(0, shard, 10);
    }
    let worker = rig.start();
    rig.wait_for_all();
    assert_eq!(worker.metric("kinesis_throttled_total"), 8.0);
    assert_eq!(worker.metric("source_errors_total"), 0.0);
    rig.finish(worker);
}

#[test]
fn a_shard_is_subscribed_to_at_most_once_a_second_whatever_fails() {
    let mut rig = Mode::FanOut.rig(1);
    let failure = Fault::Exception("InternalFailureException");
    rig.kinesis.inject(Call::SubscribeToShard, None, failure, 3);
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kinesis.refusals("LimitExceededException"), 0);
}

#[test]
fn an_error_frame_is_understood_by_its_code() {
    let mut rig = Mode::FanOut.rig(2);
    rig.kinesis.inject(Call::Event, Some(0), Fault::ErrorFrame("ThrottlingException"), 1);
    rig.kinesis.inject(Call::Event, Some(1), Fault::ErrorFrame("InternalError"), 1);
    rig.put(50);
    let worker = rig.start();
    rig.wait_for_all();
    assert!(worker.log().contains("InternalError: a scripted fault"), "{}", worker.log());
    assert_eq!(worker.metric("kinesis_throttled_total"), 1.0);
    rig.finish(worker);
}
