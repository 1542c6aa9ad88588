//! Records that a server refuses, and servers that misbehave.

use serde_json::json;
use shardgate_test_rig::{Isolation, Respond, Webhook};

use super::{into_url, lines, put_marks};

#[test]
fn only_the_bad_record_of_a_request_is_rejected_and_its_replay_has_one_id() {
    let server = Webhook::start();
    server.respond(|request| {
        Respond::Status(if request.text().contains("wrong") { 422 } else { 200 })
    });
    let mut rig = into_url(&server.url(), 1, json!({ "id_field": "id" }));
    let topic = rig.keep_dead_letters();
    put_marks(&mut rig, 70);
    rig.kinesis.stream(|stream| {
        [r#"{"wrong":1}"#, "not json"].map(|value| stream.put("key-1", value.as_bytes()))
    });
    put_marks(&mut rig, 70);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 140);
    let mut letters = rig.kafka.tail(&topic, Isolation::Committed);
    let letters = letters.wait_for(2);
    for (letter, reason) in letters.iter().zip(["has answered 422", "its value is not JSON"]) {
        assert!(
            letter.header("__connect.errors.exception.message").unwrap().contains(reason),
            "{letter:?}"
        );
    }
    worker.stop();
    let marks = lines(&server).into_iter().map(|line| line["mark"].as_str().unwrap().to_owned());
    rig.ledger.assert_values(&Vec::from_iter(marks));

    server.respond(|_| Respond::Status(200));
    rig.tool("dlq replay", &[]);
    let replayed = &lines(&server)[140..];
    assert!(
        matches!(replayed, [line] if line["wrong"] == 1 && line["id"].as_str().unwrap().len() == 32),
        "{replayed:?}"
    );
}

#[test]
fn a_wrong_url_or_login_holds_the_task_and_makes_no_dead_letter() {
    let (server, elsewhere) = (Webhook::start(), Webhook::start());
    let keys = json!({ "auth": { "token": "hunter2" } });
    let mut rig = into_url(&format!("{}/hooks/hunter3", server.url()), 1, keys);
    let topic = rig.keep_dead_letters();
    let worker = rig.start();
    for (status, advice) in [
        (401, "Check `auth`"),
        (403, "403 Forbidden"),
        (404, "Check `url`"),
        (307, "Redirects are not followed"),
    ] {
        let location = format!("Location: {}/hunter2", elsewhere.url());
        server.respond(move |_| Respond::With(status, location.clone(), "hunter2 is wrong".into()));
        put_marks(&mut rig, 5);
        worker.wait_for_error(advice);
        assert!(!worker.status(&rig.name).to_string().contains("hunter"));
        server.respond(|_| Respond::Status(200));
        worker.wait_for_metric("records_committed_total", rig.ledger.count());
    }
    assert!(
        elsewhere.accepted().is_empty() && rig.kafka.read(&topic, Isolation::Committed).is_empty()
    );
    assert!(!worker.log().contains("hunter"), "{}", worker.log());
}

#[test]
fn an_endless_or_missing_response_is_cut_off() {
    let server = Webhook::start();
    server.respond(|_| Respond::Never);
    let mut rig = into_url(&server.url(), 1, json!({ "timeout": "1s" }));
    put_marks(&mut rig, 5);
    let worker = rig.start_with(&[("RUST_LOG", "debug")]);
    worker.wait_for_log("it has not answered within 1 s");
    server.respond(|_| Respond::Endless(200, "hunter2".repeat(1000)));
    worker.wait_for_metric("records_committed_total", 5);
    assert!(!worker.log().contains("hunter2"));
}
