//! A registry that fails, and records that no registry can help.

use std::time::Instant;

use serde_json::{Value, json};
use shardgate_api::Record;
use shardgate_test_rig::{Isolation, Mood, Registry, Rig, TlsFront, free_port, wait_until};

use super::{note, note_schema};
use crate::rig;

const REASON: &str = "__connect.errors.exception.message";

/// A pipeline that decodes, and its topic of dead letters.
fn decoding(registry: Value) -> (Rig, String) {
    let mut rig = rig(1);
    rig.pipeline["transforms"] =
        json!([{ "type": "decode", "format": "avro", "registry": registry }]);
    let letters = rig.keep_dead_letters();
    (rig, letters)
}

fn put(rig: &Rig, value: &[u8]) {
    rig.kinesis.stream(|stream| stream.put("key", value));
}

/// Puts a note whose schema no worker has seen.
fn put_new(rig: &mut Rig, registry: &Registry) {
    let (text, mut schema) = (rig.ledger.count().to_string(), note_schema(&[]));
    schema["name"] = json!(format!("{}_{text}", rig.name));
    put(rig, &note(registry.register(&format!("{}-{text}", rig.name), &schema), &text));
    rig.ledger.expect("key", &json!({ "text": text }).to_string());
}

#[test]
fn a_registry_that_fails_is_reported_and_causes_no_dead_letter() {
    let registry = Registry::start();
    let (mut rig, letters) = decoding(json!(registry.url));
    let worker = rig.start();
    for (mood, cause) in [
        (Mood::Down, "cannot reach the schema registry"),
        (Mood::Silent, "has not answered within 10 s"),
        (
            Mood::Refusing(500, r#"{"error_code":50001,"message":"no store"}"#),
            "(HTTP 500): no store",
        ),
        (Mood::Refusing(429, r#"{"message":"slow down"}"#), "(HTTP 429): slow down"),
        (Mood::Refusing(403, ""), "check `registry.auth`"),
        (Mood::Refusing(404, "<html>"), "(HTTP 404): check the URL's path"),
        (Mood::Refusing(200, "<html>"), "not that of Confluent's API"),
    ] {
        registry.set(mood);
        put_new(&mut rig, &registry);
        wait_until(&format!("the status says {cause}"), || {
            worker.status(&rig.name).to_string().contains(cause)
        });
        registry.set(Mood::Willing);
        rig.wait_for_all();
    }
    rig.finish(worker);
    assert_eq!(rig.kafka.read(&letters, Isolation::Committed).len(), 0);
}

#[test]
fn a_bad_record_is_rejected_alone_and_a_flood_of_ids_makes_few_requests() {
    const FLOOD: u32 = 60;
    let registry = Registry::start();
    let (mut rig, letters) = decoding(json!(registry.url));
    let id = registry.register(&rig.name, &note_schema(&[]));
    let schema = json!({ "$schema": "http://json-schema.org/draft-07/schema#", "type": "object" });
    let other = registry.register(&format!("{}-json", rig.name), &schema);
    let bad = [
        (br#"{"text":"a"}"#.to_vec(), "the magic byte 123"),
        (vec![0, 0, 0], "cut off before the end of its schema id"),
        (note(1 << 30, "a"), "the schema id 1073741824, which the registry does not know"),
        (note(other, "a"), "`format` is `avro`"),
        (note(id, "abc")[..7].to_vec(), "the field `text` is cut off"),
        ([&note(id, "")[..5], &[0xfe; 8], &[0x7f]].concat(), "the field `text` is cut off"),
    ];
    for (value, _) in &bad {
        put(&rig, value);
        put_new(&mut rig, &registry);
    }
    let worker = rig.start();
    let mut tail = rig.kafka.tail(&letters, Isolation::Committed);
    for (letter, (_, cause)) in tail.wait_for(bad.len()).iter().zip(&bad) {
        assert!(letter.header(REASON).unwrap().contains(cause), "{cause}: {letter:?}");
    }
    rig.wait_for_all();

    let (before, began) = (registry.requests(), Instant::now());
    rig.kinesis.stream(|stream| {
        (0..50 * FLOOD)
            .for_each(|index| drop(stream.put("key", &note((1 << 29) + index % FLOOD, "a")[..])));
    });
    worker.wait_for_metric("dead_letters_total", bad.len() + 50 * FLOOD as usize);
    // An unknown id is asked for with its subject, and then without.
    let requests = (registry.requests() - before) / 2;
    assert!(requests <= 1 + began.elapsed().as_millis() as usize / 50, "{requests}");
    assert!(requests <= 5 * FLOOD as usize, "{requests}");
    rig.finish(worker);
}

#[test]
fn an_id_that_was_unknown_is_asked_for_again_before_a_later_record_is_rejected() {
    let registry = Registry::start();
    let (mut rig, _) = decoding(json!(registry.url));
    let id = registry.register(&rig.name, &note_schema(&[]));
    registry.set(Mood::Refusing(404, r#"{"error_code":40403,"message":"Schema not found"}"#));
    put(&rig, &note(id, "early"));
    let worker = rig.start();
    worker.wait_for_metric("dead_letters_total", 1);

    registry.set(Mood::Willing);
    put(&rig, &note(id, "late"));
    rig.ledger.expect("key", r#"{"text":"late"}"#);
    rig.finish(worker);
}

#[test]
fn a_registry_is_reached_through_tls_with_a_login_that_no_log_shows() {
    let registry = Registry::start();
    let (mut rig, _) = decoding(Value::Null);
    let (backend, path) = registry.url.split_at(registry.url.find("/apis").unwrap());
    let front = TlsFront::start(backend, rig.folder());
    let url = format!("https://127.0.0.1:{}, {}{path}", free_port(), front.endpoint);
    let basic = json!({ "username": "app", "password": "hunter2" });
    for (auth, login) in
        [(basic, "Basic YXBwOmh1bnRlcjI="), (json!({ "token": "hunter2" }), "Bearer hunter2")]
    {
        rig.pipeline["transforms"][0]["registry"] =
            json!({ "url": url, "auth": auth, "tls": { "ca_file": front.certificate } });
        registry.set(Mood::Guarded("another"));
        put_new(&mut rig, &registry);
        let worker = rig.start();
        worker.wait_for_log("HTTP 401");
        registry.set(Mood::Guarded(login));
        rig.wait_for_all();
        assert!(!worker.log().contains("hunter2") && !worker.log().contains("YXBwOmh1"));
        rig.finish(worker);
    }

    rig.pipeline["transforms"][0]["registry"] = json!(format!("{}{path}", front.endpoint));
    put_new(&mut rig, &registry);
    rig.start().wait_for_log("invalid peer certificate");
}

#[test]
fn a_record_that_waits_for_its_schema_is_undone_in_the_transforms_before() {
    let registry = Registry::start();
    let (mut rig, _) = decoding(json!(registry.url));
    let steps = rig.pipeline["transforms"].as_array_mut().unwrap();
    steps.insert(0, json!({ "type": "dedupe", "by": "$key", "ttl": "1h" }));
    put_new(&mut rig, &registry);
    let worker = rig.start();
    rig.finish(worker);

    let id = registry.register(&rig.name, &note_schema(&[]));
    let sample = Record::new(None, Some(note(id, "a").into()));
    let plugins = shardgate_formats::register(Default::default());
    shardgate_testkit::check_transform(&plugins, rig.pipeline["transforms"][1].take(), &[sample])
        .unwrap();
}

#[test]
fn a_node_that_does_not_know_an_id_yet_rejects_no_record() {
    let unaware = Mood::Refusing(404, r#"{"error_code":40403,"message":"Schema not found"}"#);
    let (behind, ahead) = (Registry::start(), Registry::start());
    let (mut rig, _) = decoding(json!(format!("{},{}", behind.url, ahead.url)));
    behind.set(unaware);
    put_new(&mut rig, &ahead);
    let worker = rig.start();
    rig.finish(worker);
}
