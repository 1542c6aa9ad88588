//! G6 on a stream that is older than its retention period, whose oldest records keep expiring.

use std::time::Duration;

use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault};
use shardgate_test_rig::{Isolation, Rig, Worker, wait_until};

use super::read_through;
use crate::modes::{Mode, in_both_modes};

in_both_modes!(a_restart_at_the_horizon_is_a_loss_only_after_the_grace_period);

const RETENTION: Duration = Duration::from_secs(24 * 3600);
const MINUTE: Duration = Duration::from_secs(60);

#[track_caller]
fn wait_for_last_record(rig: &Rig, worker: &Worker) {
    wait_until("the last record has arrived", || {
        assert!(!worker.log().contains("may have expired"));
        rig.read(Isolation::Committed).last().is_some_and(|message| message.key == "last")
    });
}

#[test]
fn a_first_start_that_the_trimming_overtakes_reports_no_loss() {
    let mut rig = crate::rig(1);
    rig.kinesis.stream(|stream| {
        for index in 0..12_000 {
            let life = Duration::from_millis(10) * index;
            stream.put_aged(0, "key", index.to_string().into_bytes(), RETENTION - life);
        }
        stream.put_aged(0, "last", &b"12000"[..], RETENTION - 2 * MINUTE);
    });
    // The first page spans a quarter of a second, which expires during the pause after it.
    let throttled = Fault::Exception("ProvisionedThroughputExceededException");
    rig.kinesis.inject(Call::GetRecords, None, Fault::Spared, 1);
    rig.kinesis.inject(Call::GetRecords, None, throttled, 1);

    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    wait_for_last_record(&rig, &worker);
    let messages = rig.read(Isolation::Committed);
    let numbers: Vec<u32> = messages.iter().map(|message| message.value.parse().unwrap()).collect();
    assert!(numbers[25] > numbers[24] + 1, "the trimming overtook the reader");
    assert!(numbers.is_sorted_by(|earlier, later| earlier < later));
}

fn a_restart_at_the_horizon_is_a_loss_only_after_the_grace_period(mode: Mode) {
    for (downtime, is_loss) in [(2 * MINUTE, false), (6 * MINUTE, true)] {
        let mut rig = mode.rig(1);
        rig.kinesis.stream(|stream| {
            for _ in 0..10_001 {
                stream.put_aged(0, "key", &b""[..], RETENTION - 2 * MINUTE);
            }
            stream.put_aged(0, "last", &b""[..], RETENTION - 10 * MINUTE);
        });
        rig.kinesis.inject(mode.read(), None, Fault::Spared, 1);
        rig.kinesis.inject(mode.read(), None, Fault::EmptyPage, usize::MAX);
        let worker = rig.start();
        worker.wait_for_metric("records_committed_total", 1);
        worker.stop();

        rig.kinesis.clear_faults();
        rig.kinesis.stream(|stream| stream.backdate(downtime.as_millis() as u64));
        let earlier = read_through(&rig, 0).unwrap() - downtime;
        rig.edit_checkpoint(0, |value| value["read_through"] = json!(earlier));
        let worker = rig.start();
        if is_loss {
            assert!(worker.wait_for_failure().contains("may have expired unread"));
        } else {
            wait_for_last_record(&rig, &worker);
        }
    }
}

#[test]
fn a_shard_that_expires_just_after_the_first_start_is_no_loss() {
    let mut rig = crate::rig(1);
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(10);
    rig.kinesis.inject(Call::GetRecords, Some(0), Fault::EmptyPage, usize::MAX);
    let worker = rig.start();
    wait_until("the parent is open", || rig.kinesis.calls(Call::GetRecords, Some(0)) > 0);
    rig.kinesis.stream(|stream| stream.shards[0].is_expired = true);
    rig.finish(worker);
}
