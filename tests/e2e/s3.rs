//! The `s3` sink.

use std::io::Read;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Kafka, Rig, S3, wait_until};

use crate::rig;

/// From a file with `lines` into the bucket, with checkpoints in Kafka.
pub(crate) fn into_bucket(s3: &S3, lines: &str, keys: Value) -> Rig {
    let mut rig = rig(1);
    rig.read_from_file(lines);
    rig.pipeline["sink"] = s3.sink("s3://lake/out");
    rig.sink(json!({ "roll": { "age": "200ms" } }));
    rig.sink(keys);
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    rig
}

/// About `mebibytes` of lines.
pub(crate) fn noise(mebibytes: usize) -> String {
    let line = |_| {
        format!(
            "\"{}\"\n",
            std::iter::repeat_with(fastrand::alphanumeric).take(64).collect::<String>().repeat(16)
        )
    };
    (0..mebibytes << 10).map(line).collect()
}

#[test]
fn objects_are_compressed_and_lie_under_their_topic_and_time_whatever_the_topic_holds() {
    let (s3, kafka) = (S3::start(), Kafka::shared());
    for (compression, suffix) in [("gzip", ".jsonl.gz"), ("zstd", ".jsonl.zst")] {
        let keys = json!({ "url": format!("s3://lake/{compression}"), "compression": compression, "path": "{topic}/day={date}/{hour}" });
        let mut rig = into_bucket(&s3, "", keys);
        let (topic, letters) = (rig.read_from_kafka(&kafka, 1), rig.keep_dead_letters());
        rig.pipeline["transforms"] = json!([{ "type": "regex_router", "regex": ".*", "replacement": "../../x", "when": ".up" }]);
        let records = [("{\"up\":\n false}", 0), (r#"{"up":true}"#, 3_600_000)];
        kafka.send(records.map(|(value, later)| {
            BaseRecord::to(&topic).key("k").payload(value).timestamp(1_769_846_400_000 + later)
        }));
        kafka.send([BaseRecord::<str, str>::to(&topic).key("tombstone")]);
        let worker = rig.start();
        worker.wait_for_metric("dead_letters_total", 1);
        assert_eq!(kafka.tail(&letters, Isolation::Committed).wait_for(1)[0].key, "tombstone");

        let objects = s3.list(&format!("prefix={compression}/"));
        let expected = [
            ("%2E.%2F..%2Fx/day=2026-01-31/09", "{\"up\":true}\n"),
            (&format!("{topic}/day=2026-01-31/08"), "{\"up\": false}\n"),
        ];
        assert_eq!(objects.len(), 2, "{objects:?}");
        for (key, (folder, line)) in objects.iter().zip(expected) {
            assert!(
                key.starts_with(&format!("{compression}/{folder}/")) && key.ends_with(suffix),
                "{key}"
            );
            let (packed, mut text) = (s3.get(key), String::new());
            match compression {
                "gzip" => flate2::read::GzDecoder::new(&packed[..]).read_to_string(&mut text),
                _ => zstd::Decoder::new(&packed[..]).unwrap().read_to_string(&mut text),
            }
            .unwrap();
            assert_eq!(text, line);
        }
    }
}

#[test]
fn objects_roll_by_size_and_at_the_spool_s_limit_and_the_rest_at_a_stop() {
    let (s3, lines) = (S3::start(), noise(5));
    for keys in [
        json!({ "roll": { "size": "1MiB", "age": "24h" } }),
        json!({ "roll": { "age": "24h" }, "spool": { "limit": "1MiB" } }),
    ] {
        let mut rig = into_bucket(&s3, &lines, keys);
        let worker = rig.start();
        worker.wait_for_metric("records_read_total", 5 << 10);
        worker.wait_for_metric("records_committed_total", 3 << 10);
        worker.stop();
        assert!((3..=12).contains(&s3.visible().len()) && s3.text() == lines, "{:?}", s3.visible());
        s3.visible().iter().for_each(|key| drop(s3.call("DELETE", &format!("/lake/{key}"), "")));
    }
}

#[test]
fn a_crash_after_the_commit_or_halfway_through_publishing_shows_the_object_once() {
    let s3 = S3::start();
    s3.call(
        "PUT",
        "/lake?versioning",
        "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>",
    );
    let mut rig = into_bucket(&s3, "1\n2\n", json!({}));
    for (cut, words, visible) in
        [("x-amz-copy-source", "cannot publish", ""), ("DELETE /", "cannot publish", "1\n2\n")]
    {
        s3.cut(Some(cut));
        rig.start().wait_for_log(words);
        assert_eq!((s3.text(), s3.hidden().len()), (visible.into(), 1));
        assert!(!s3.hidden()[0].contains(".jsonl"), "a reader's pattern would match it");
    }
    s3.cut(None);
    let worker = rig.start();
    worker.wait_until_ready();
    worker.stop();
    assert_eq!((s3.text(), s3.hidden().len()), ("1\n2\n".into(), 0));
    assert_eq!(s3.list("versions&prefix=out/in").len(), 1);
}

#[test]
fn a_reset_of_the_offsets_publishes_what_is_committed_or_is_refused() {
    let s3 = S3::start();
    let mut rig = into_bucket(&s3, "1\n", json!({ "path": "NoSuchBucket" }));
    s3.cut(Some("x-amz-copy-source"));
    let (worker, name) = (rig.start(), &rig.name);
    let call =
        |method, route| worker.call(method, &format!("/connectors/{name}/{route}"), &Value::Null);
    worker.wait_for_log("cannot publish");
    call("PUT", "stop");
    worker.wait_for_state(name, "STOPPED", 0);
    let (code, reply) = call("DELETE", "offsets");
    assert!(code >= 500 && reply.to_string().contains("must be published first"), "{reply}");
    s3.cut(None);
    assert_eq!((call("DELETE", "offsets").0, s3.text()), (200, "1\n".into()));
}

#[test]
fn a_committed_object_that_is_gone_stops_the_task_until_its_loss_is_accepted() {
    let s3 = S3::start();
    let mut rig = into_bucket(&s3, "1\n", json!({}));
    rig.pipeline["checkpoints"] = json!({ "path": rig.folder().join("state") });
    rig.worker_file.as_object_mut().unwrap().remove("kafka");
    s3.cut(Some("x-amz-copy-source"));
    rig.start().wait_for_log("cannot publish");
    s3.cut(None);
    s3.call("DELETE", &format!("/lake/{}", s3.hidden()[0]), "");
    assert!(rig.start().wait_for_failure().contains("is gone"));

    rig.tool("offsets accept", &[]).expect(0, &["giving up committed output"]);
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "RUNNING", 1);
    worker.stop();
    assert_eq!(s3.text(), "");
}

#[test]
fn a_large_object_goes_in_parts_and_an_upload_that_a_crash_has_left_is_aborted() {
    let (s3, lines) = (S3::start(), noise(20));
    let mut rig = into_bucket(&s3, &lines, json!({ "roll": { "size": "17MiB", "age": "24h" } }));
    s3.cut(Some("partNumber=2"));
    let worker = rig.start();
    wait_until("an upload is under way", || !s3.hidden().is_empty());
    worker.kill();
    assert_eq!((s3.list("uploads").len(), s3.visible().len()), (1, 0));

    s3.cut(None);
    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 20 << 10);
    worker.wait_for_metric("records_committed_total", 16 << 10);
    worker.stop();
    assert!(s3.text() == lines);
    assert_eq!((s3.list("uploads"), s3.hidden()), (vec![], vec![]));
}

#[test]
fn a_missing_bucket_is_named_and_loses_nothing() {
    let s3 = S3::start();
    s3.call("DELETE", "/lake", "");
    let mut rig = into_bucket(&s3, "1\n", json!({}));
    let worker = rig.start();
    assert!(worker.wait_for_error("the bucket does not exist").contains("s3://lake/out"));
    s3.call("PUT", "/lake", "");
    wait_until("the record has arrived", || s3.text() == "1\n");
}
