//! `shardgate demo` on a real broker.

use std::process::Command;

use shardgate_test_rig::Kafka;

use crate::PROGRAM;

#[test]
fn the_demo_crashes_its_worker_in_a_transaction_and_still_matches() {
    let output = Command::new(PROGRAM)
        .args(["demo", "--brokers", &Kafka::shared().brokers])
        .output()
        .unwrap();
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stderr.is_empty(), "{stdout}{stderr}");
    assert!(stdout.contains("kill -9") && !stdout.contains("mock"), "{stdout}");
    assert!(
        stdout.ends_with("OK: all 25000 orders arrived exactly once, in order per key.\n"),
        "{stdout}"
    );
}
