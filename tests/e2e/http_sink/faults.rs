//! Nothing is lost, and each key's first deliveries are in order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use shardgate_test_rig::{Nginx, Respond, Rig, Webhook, wait_until};

use super::{into_url, lines, put_marks};

fn first_deliveries(server: &Webhook) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let marks = lines(server).into_iter().map(|line| line["mark"].as_str().unwrap().to_owned());
    marks.filter(|mark| seen.insert(mark.clone())).collect()
}

#[track_caller]
fn wait_for_all(rig: &Rig, server: &Webhook) {
    wait_until("all records have arrived", || first_deliveries(server).len() == rig.ledger.count());
}

#[test]
fn order_and_ids_survive_a_kill_a_freeze_a_reshard_throttling_and_a_restart_of_the_server() {
    let server = Webhook::start();
    // Requests overtake each other.
    server.respond(|_| {
        std::thread::sleep(Duration::from_millis(fastrand::u64(..30)));
        Respond::Status(200)
    });
    let mut nginx = Nginx::start(&server.url(), "");
    let keys = json!({ "id_field": "id", "batch": { "max_records": 7 } });
    let mut rig = into_url(&format!("http://{}/in", nginx.address), 2, keys);
    rig.pipeline["tasks"] = json!(2);

    // This worker never commits, so all that it has sent is sent again.
    rig.pipeline["commit"]["interval"] = json!("30s");
    let worker = rig.start();
    put_marks(&mut rig, 600);
    wait_until("some records have arrived", || lines(&server).len() >= 200);
    worker.kill();

    rig.pipeline["commit"]["interval"] = json!("200ms");
    let frozen = rig.start();
    put_marks(&mut rig, 600);
    wait_until("new records have arrived", || first_deliveries(&server).len() >= 700);
    frozen.process.freeze();
    rig.kinesis.stream(|stream| stream.split(0));
    put_marks(&mut rig, 200);
    let worker = rig.start();
    wait_for_all(&rig, &server);
    frozen.process.thaw();
    put_marks(&mut rig, 200);
    frozen.wait_for_metric("task_restarts_total", 1);
    frozen.kill();
    worker.kill();

    nginx.restart("limit_req zone=slow;");
    let worker = rig.start();
    put_marks(&mut rig, 100);
    wait_until("nginx has throttled", || nginx.answered(429) > 3);
    nginx.kill();
    put_marks(&mut rig, 200);
    wait_until("requests have failed", || {
        worker.metric_where("sink_requests_total", "failed") > 0.0
    });
    nginx.restart("");
    wait_for_all(&rig, &server);
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    worker.stop();

    rig.ledger.assert_values(&first_deliveries(&server));
    let all = lines(&server);
    assert!(all.len() > rig.ledger.count(), "no record was repeated");
    let pairs: BTreeSet<_> = all.iter().map(Value::to_string).collect();
    let ids: BTreeSet<_> = all.iter().map(|line| line["id"].as_str().unwrap()).collect();
    assert_eq!([pairs.len(), ids.len()], [rig.ledger.count(); 2]);
}

#[test]
fn a_429_waits_for_as_long_as_the_server_asks_and_repeats_nothing() {
    let (server, calls) = (Webhook::start(), AtomicUsize::new(0));
    server.respond(move |_| match calls.fetch_add(1, Ordering::SeqCst) {
        1 => Respond::With(429, "Retry-After: 2".into(), String::new()),
        _ => Respond::Status(200),
    });
    let mut rig =
        into_url(&server.url(), 1, json!({ "batch": { "max_records": 20, "concurrency": 1 } }));
    put_marks(&mut rig, 60);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 60);
    let accepted = server.accepted();
    assert!(accepted[1].at - accepted[0].at >= Duration::from_secs(2));
    assert_eq!((lines(&server).len(), worker.metric("task_restarts_total")), (60, 0.0));
    assert_eq!(worker.metric_where("sink_requests_total", "throttled"), 1.0);
}

#[test]
fn records_that_transforms_have_made_keep_their_ids_after_a_kill() {
    let server = Webhook::start();
    let mut rig = into_url(&server.url(), 1, json!({ "format": "raw" }));
    rig.pipeline["commit"]["interval"] = json!("30s");
    rig.pipeline["transforms"] = json!([
        { "type": "split", "format": "json_array" },
        { "type": "batch", "max_count": 2, "format": "lines" },
    ]);
    rig.kinesis
        .stream(|stream| ["[1,1,1]", "[1,1,1]"].map(|value| stream.put("key", value.as_bytes())));
    for count in [3, 6] {
        let worker = rig.start();
        wait_until("the batches have arrived", || server.accepted().len() == count);
        worker.kill();
    }
    let mut deliveries = BTreeMap::<_, usize>::new();
    for request in server.accepted() {
        *deliveries.entry(request.headers["idempotency-key"].clone()).or_default() += 1;
    }
    assert_eq!(Vec::from_iter(deliveries.into_values()), [2, 2, 2]);
}

#[test]
fn a_filter_that_is_added_after_a_crash_changes_no_other_record_s_id() {
    let server = Webhook::start();
    let mut rig = into_url(&server.url(), 1, json!({ "id_field": "id" }));
    rig.pipeline["commit"]["interval"] = json!("30s");
    rig.kinesis.stream(|stream| stream.put("key", &br#"[{"n":0},{"n":1},{"n":2}]"#[..]));
    for (filter, count) in [(".", 3), ("select(.n > 0)", 5)] {
        rig.pipeline["transforms"] =
            json!([{ "type": "split", "format": "json_array" }, { "type": "jq", "value": filter }]);
        let worker = rig.start();
        wait_until("the records have arrived", || lines(&server).len() == count);
        worker.kill();
    }
    assert_eq!(lines(&server)[1..3], lines(&server)[3..]);
}

#[test]
fn a_slow_sink_commits_within_a_page_and_stops_without_repeats() {
    let server = Webhook::start();
    let mut rig = into_url(&server.url(), 1, json!({ "format": "raw", "rate_limit": 20 }));
    put_marks(&mut rig, 5000);
    for _ in 0..2 {
        let worker = rig.start();
        worker.wait_for_metric("records_committed_total", 20);
        worker.stop();
    }
    let bodies = Vec::from_iter(server.accepted().into_iter().map(|request| request.body));
    assert_eq!(BTreeSet::from_iter(&bodies).len(), bodies.len());
}
