//! The status page, in headless Chromium. `browser.cjs` has what a person does there.

use std::process::Command;

use serde_json::json;
use shardgate_test_rig::{Running, request, wait_until};

use crate::{PROGRAM, rig};

fn browse(scene: &str, url: &str) {
    let mut node = Command::new("node");
    node.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/page/browser.cjs"), scene, url]);
    node.env("NODE_PATH", format!("{}/node_modules", std::env::var("SHARDGATE_SERVERS").unwrap()));
    Running::start(&mut node).finish().expect(0, &[]);
}

#[test]
fn the_page_shows_lineage_lag_and_errors_as_text_and_its_buttons_work() {
    let mut rig = rig(2).clustered();
    rig.worker_file["api"] = json!({ "token": "hunter2" });
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": "error(.)" }]);
    rig.kinesis.stream(|stream| {
        stream.split(0);
        stream.put_in(1, "key", &br#""<img src=x onerror=\"document.title='run'\">""#[..]);
        stream.merge(3, 1);
    });
    // The record that stops the task must come after shard 0 has ended.
    rig.kinesis.inject(
        shardgate_kinesis_fake::Call::GetRecords,
        Some(1),
        shardgate_kinesis_fake::Fault::EmptyPage,
        usize::MAX,
    );
    let worker = rig.start();
    rig.wait_for_stage(3, "SHARD_END");
    rig.kinesis.clear_faults();
    assert_eq!(request(&worker.address, "GET", "/ui", &[], "").code, 401);
    browse("incident", &format!("http://{}/ui", worker.address));
}

#[test]
fn the_page_shows_a_thousand_shards() {
    let mut rig = rig(1000);
    rig.source(json!({ "poll_interval": "4m" }));
    rig.pipeline["tasks"] = json!(4);
    let worker = rig.start();
    worker.wait_until_ready();
    browse("thousand", &format!("http://{}/ui/", worker.address));
}

#[test]
fn the_demo_stays_up_to_show_the_page() {
    let demo = Running::start(Command::new(PROGRAM).args(["demo", "--stay"]));
    let mut url = None;
    wait_until("it names the page", || {
        url = demo
            .text("stdout")
            .split_whitespace()
            .find(|word| word.ends_with("/ui"))
            .map(str::to_owned);
        url.is_some()
    });
    let browsed = std::panic::catch_unwind(|| browse("demo", &url.unwrap()));
    demo.process.terminate();
    demo.finish().expect(0, &["OK: all"]);
    browsed.unwrap();
}
