//! G7's formula, as `run` logs it.

use serde_json::json;
use shardgate_test_rig::Worker;

use crate::rig;

fn needed_mib(worker: &Worker) -> f64 {
    worker.wait_for_log("needed_mib")["needed_mib"].as_f64().unwrap()
}

#[test]
fn the_logged_figure_follows_the_manual_and_bounds_a_load_of_state() {
    let mut rig = rig(2);
    rig.worker_file["memory_limit"] = json!("16MiB");
    // The figure may be logged before the splits are open, or after. With this limit, both round to the same MiB.
    rig.pipeline["state_limit"] = json!("16MiB");
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": ".", "ttl": "1h" }]);
    rig.kinesis.stream(|stream| {
        for id in 0..150_000 {
            stream.put_in(id % 2, "key", id.to_string().into_bytes());
        }
    });
    let worker = rig.start();
    // Each step has a deadline of its own, because a debug build is slow on a busy machine.
    for count in (5_000..=150_000).step_by(5_000) {
        worker.wait_for_metric("records_committed_total", count);
    }
    worker.stop();

    let worker = rig.start();
    worker.wait_for_log("loaded the transforms' state");
    // The lowest limit, the program, one record in the transforms, the task, its state, and a little more.
    assert_eq!(needed_mib(&worker), 80.0 + 100.0 + 64.0 + 4.0 + 3.0 * 16.0 + 2.0);
    assert!(worker.process.peak_memory() < needed_mib(&worker));
}

#[test]
fn a_container_with_less_memory_is_warned_of() {
    let mut rig = rig(1);
    let worker = rig.start_in_container(300);
    let warning = worker.wait_for_log("needed_mib");
    assert_eq!((&warning["level"], &warning["container_mib"]), (&json!("WARN"), &json!(300)));
    worker.stop();

    let worker = rig.start_in_container(400);
    assert_eq!(worker.wait_for_log("needed_mib")["level"], "INFO");
}
