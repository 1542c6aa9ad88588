//! The status page, in headless Chromium. `browser.cjs` has what a person does there.

use std::fs;
use std::process::Command;

use serde_json::json;
use shardgate_test_rig::{Running, request, wait_until};

use crate::{PROGRAM, rig};

fn browse(arguments: &[&str]) {
    let mut node = Command::new("node");
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/page/browser.cjs")).args(arguments);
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
    browse(&["incident", &format!("http://{}/ui", worker.address)]);
}

#[test]
fn the_page_and_the_status_command_show_the_worst_first_with_its_reason() {
    let mut rig = rig(1);
    rig.put(3);
    let (folder, letters) = (rig.folder().join("pipelines"), format!("{}.dlq", rig.name));
    fs::create_dir(&folder).unwrap();
    let write = |name: &str, change: &dyn Fn(&mut serde_json::Value)| {
        let mut pipeline = rig.pipeline.clone();
        pipeline["name"] = json!(name);
        change(&mut pipeline);
        fs::write(folder.join(format!("{name}.yaml")), pipeline.to_string()).unwrap();
    };
    let parse = json!([{ "type": "jq", "value": ".id" }]);
    ["p0", "p1", "x-broken"].into_iter().for_each(|name| write(name, &|_| {}));
    write("w-backfill", &|pipeline| pipeline["source"]["end"] = json!("now"));
    write("y-junk", &|pipeline| {
        pipeline["transforms"] = parse.clone();
        pipeline["errors"] = json!({ "dead_letter_topic": letters });
    });
    write("z-failed", &|pipeline| pipeline["transforms"] = parse.clone());
    rig.paths = Some(vec![folder.clone()]);
    let worker = rig.start();
    worker.wait_for_state("x-broken", "RUNNING", 1);
    fs::write(folder.join("x-broken.yaml"), "name: x-broken\nsource: [").unwrap();
    fs::write(folder.join("new.yaml"), "name: [").unwrap();

    let url = format!("http://{}", worker.address);
    browse(&["trouble", &format!("{url}/ui"), &worker.process.id().to_string()]);
    let status = Running::start(Command::new(PROGRAM).args(["status", "--api", &url])).finish();
    let status = status.expect(1, &["x-broken  WARNING", "w-backfill  FINISHED", "3 dead letters"]);
    assert!(status.stdout.starts_with("z-failed  FAILED"), "{}", status.stdout);
}

#[test]
fn the_page_shows_a_thousand_shards() {
    let mut rig = rig(1000);
    rig.source(json!({ "poll_interval": "4m" }));
    rig.pipeline["tasks"] = json!(4);
    let worker = rig.start();
    worker.wait_until_ready();
    browse(&["thousand", &format!("http://{}/ui/", worker.address)]);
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
    let browsed = std::panic::catch_unwind(|| browse(&["demo", &url.unwrap()]));
    demo.process.terminate();
    demo.finish().expect(0, &["OK: all"]);
    browsed.unwrap();
}
