//! `dlq show` and `dlq replay`.

use std::fs;

use serde_json::{Value, json};
use shardgate_test_rig::{Gate, Isolation, Postgres, Rig, wait_until};

use crate::rig;

/// Records whose `n` is below `least` are rejected.
fn demand(rig: &mut Rig, least: usize) {
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": format!(r#"if .n < {least} then error("too small") end"#) }]);
}

/// Puts the records with these `n`, and runs the pipeline until it has set `letters` of them aside.
fn run(rig: &mut Rig, numbers: std::ops::Range<usize>, letters: usize) {
    for n in numbers.clone() {
        rig.kinesis.stream(|stream| {
            stream.put(&format!("key-{n}"), json!({ "n": n }).to_string().into_bytes())
        });
    }
    let worker = rig.start();
    worker.wait_for_metric("dead_letters_total", letters);
    worker.wait_for_metric("records_committed_total", numbers.len() - letters);
    worker.stop();
}

fn counts(rig: &Rig, flags: &[&str]) -> [u64; 3] {
    let outcome = rig.tool("dlq replay", &[flags, &["--json"]].concat());
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap_or_default();
    outcome.expect(i32::from(report["rejected"] != 0), &[]);
    ["letters", "delivered", "rejected"].map(|name| report[name].as_u64().unwrap())
}

fn numbers(values: impl IntoIterator<Item = String>) -> Vec<u64> {
    let mut all: Vec<_> = values
        .into_iter()
        .map(|value| serde_json::from_str::<Value>(&value).unwrap()["n"].as_u64().unwrap())
        .collect();
    all.sort();
    all
}

fn in_topic(rig: &Rig) -> Vec<u64> {
    numbers(rig.read(Isolation::Committed).into_iter().map(|message| message.value))
}

#[test]
fn a_dead_letter_undoes_no_redaction_and_is_replayed_from_after_it() {
    let hash =
        json!({ "type": "jq", "id": "hash", "value": ".card |= sha256[:4]", "redacts": true });
    let mask = json!({ "type": "mask_field", "fields": ["card"], "replacement": "****" });
    for (redaction, card) in [(mask, "****"), (hash, "1f58")] {
        let mut rig = rig(1);
        let letters = rig.keep_dead_letters();
        demand(&mut rig, 1);
        rig.pipeline["transforms"].as_array_mut().unwrap().insert(0, redaction.clone());
        rig.kinesis.stream(|stream| stream.put("key", &br#"{"n":0,"card":"4111"}"#[..]));
        rig.start().wait_for_metric("dead_letters_total", 1);
        let redacted = json!({ "n": 0, "card": card }).to_string();
        assert_eq!(rig.kafka.tail(&letters, Isolation::Committed).wait_for(1)[0].value, redacted);

        rig.pipeline["transforms"] = json!([redaction]);
        assert_eq!(counts(&rig, &[]), [1, 1, 0]);
        assert_eq!(rig.read(Isolation::Committed)[0].value, redacted);
    }
}

#[test]
fn a_redacted_letter_keeps_its_place_leaves_no_identity_and_follows_the_sink_s_topic() {
    let mut rig = rig(1);
    let letters = rig.keep_dead_letters();
    demand(&mut rig, 1);
    let dedupe = json!({ "type": "dedupe", "by": ".id", "ttl": "1h" });
    let mask = json!({ "type": "mask_field", "fields": ["card"] });
    let demanding = rig.pipeline["transforms"][0].clone();
    rig.pipeline["transforms"] = json!([dedupe, mask, demanding]);
    for n in [0, 1] {
        let value = json!({ "id": "same", "n": n, "card": "4111" }).to_string();
        rig.kinesis.stream(|stream| stream.put("key", value.into_bytes()));
    }
    let worker = rig.start();
    worker.wait_for_metric("dead_letters_total", 1);
    wait_until("the corrected record is delivered", || in_topic(&rig) == [1]);
    worker.stop();
    let letter = rig.kafka.tail(&letters, Isolation::Committed).wait_for(1)[0].clone();
    assert!(letter.header("shardgate.position").is_some());

    let other = format!("{}.other", rig.name);
    rig.sink(json!({ "topic": other }));
    rig.pipeline["transforms"] = json!([mask]);
    assert_eq!(counts(&rig, &[]), [1, 1, 0]);
    assert_eq!(in_topic(&rig).len(), 1);
    rig.kafka.tail(&other, Isolation::Committed).wait_for(1);
}

#[test]
fn a_redacted_batch_is_not_named_after_one_of_its_records() {
    let mut rig = rig(1);
    let letters = rig.keep_dead_letters();
    rig.pipeline["transforms"] = json!([
        { "type": "batch", "max_count": 2 },
        { "type": "jq", "id": "redact", "value": "length", "redacts": true },
        { "type": "jq", "value": r#"error("no")"# },
    ]);
    (0..2).for_each(|_| _ = rig.kinesis.stream(|stream| stream.put("key", &b"{}"[..])));
    let _worker = rig.start();
    let letter = rig.kafka.tail(&letters, Isolation::Committed).wait_for(1)[0].clone();
    assert_eq!((&*letter.value, letter.header("shardgate.position")), ("2", None));
}

/// The same story for each store. `delivered` reads the sink.
fn replay_in_two_steps(mut rig: Rig, delivered: impl Fn(&Rig) -> Vec<u64>) {
    rig.pipeline["tasks"] = json!(2);
    rig.tool("dlq show", &[]).expect(0, &["0 waiting"]);
    demand(&mut rig, 40);
    run(&mut rig, 0..50, 40);
    rig.tool("dlq show", &["--limit", "2"]).expect(
        0,
        &["rejected by jq: ", "too small", r#"{"n":"#, "40 waiting, 0 replayed, 2 shown"],
    );

    demand(&mut rig, 10);
    assert_eq!(counts(&rig, &["--dry-run"]), [40, 30, 10]);
    assert_eq!(delivered(&rig), Vec::from_iter(40..50));
    assert_eq!(counts(&rig, &[]), [40, 30, 10]);
    rig.tool("dlq show", &[]).expect(0, &["10 waiting, 30 replayed, 10 rejected again"]);
    demand(&mut rig, 0);
    let worker = rig.start();
    worker.wait_until_ready();
    assert_eq!([counts(&rig, &[]), counts(&rig, &[])], [[10, 10, 0], [0, 0, 0]]);
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    worker.stop();

    // The bookmarks outlast a reset.
    rig.tool("offsets reset", &["--to", "latest"]).expect(0, &[]);
    assert_eq!(counts(&rig, &[]), [0, 0, 0]);
    assert_eq!(delivered(&rig), Vec::from_iter(0..50));
}

#[test]
fn letters_in_a_topic_are_replayed_once_through_the_current_transforms() {
    let mut rig = rig(2);
    let letters = rig.keep_dead_letters();
    rig.kafka.create_topic(&letters, 3, &[]);
    rig.kafka.produce(&letters, "foreign", "no letter of ours");
    replay_in_two_steps(rig, in_topic);
}

#[test]
fn letters_in_a_table_are_replayed_once() {
    let (postgres, mut rig) = (Postgres::started(), rig(2));
    rig.pipeline["sink"] = json!({ "type": "postgres", "url": postgres.url, "table": "t", "create_table": true, "columns": { "n": "int" } });
    rig.pipeline["errors"] = json!({ "dead_letter_table": "letters" });
    replay_in_two_steps(rig, |_| numbers(postgres.query("SELECT row_to_json(t) FROM t")));
}

#[test]
fn letters_in_a_folder_are_replayed_once_into_objects() {
    let mut rig = rig(2);
    rig.pipeline["sink"] =
        json!({ "type": "s3", "url": "file://./lake", "path": "all", "roll": { "age": "200ms" } });
    (rig.pipeline["checkpoints"], rig.pipeline["errors"]) =
        (json!({ "path": "store" }), json!({ "dead_letter_path": "letters" }));
    replay_in_two_steps(rig, |rig| {
        let files = fs::read_dir(rig.folder().join("lake/all")).unwrap();
        numbers(
            files
                .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
                .collect::<String>()
                .lines()
                .map(Into::into),
        )
    });
}

#[test]
fn a_replay_that_is_killed_fenced_or_left_in_doubt_repeats_and_loses_nothing() {
    let mut rig = rig(1);
    let letters = rig.keep_dead_letters();
    for (round, gate) in [Gate::HoldRecords, Gate::HoldRecords, Gate::LoseReply, Gate::LoseRequest]
        .into_iter()
        .enumerate()
    {
        demand(&mut rig, usize::MAX >> 12);
        run(&mut rig, round * 20..(round + 1) * 20, 20);
        demand(&mut rig, 0);
        rig.close_gate(gate);
        let mut first = rig.start_gated_tool("dlq replay", &[]);
        if round < 2 {
            wait_until("its commit is held", || first.text("stderr").contains("is held"));
            (round == 0).then(|| first.process.kill());
            counts(&rig, &[]);
            rig.open_gate(gate);
        }
        if round > 0 {
            first.finish().expect(1, &["Run it again"]);
        }
        counts(&rig, &[]);
        assert_eq!(in_topic(&rig), Vec::from_iter(0..(round as u64 + 1) * 20));
    }

    // A topic that is created again repeats its offsets.
    rig.kafka.delete_topics(&[&letters]);
    wait_until("it is gone", || !rig.topics().contains(&letters));
    demand(&mut rig, 100);
    run(&mut rig, 80..85, 5);
    demand(&mut rig, 0);
    assert_eq!([counts(&rig, &[]), counts(&rig, &[])], [[5, 5, 0], [0, 0, 0]]);
}

#[test]
fn a_piece_goes_in_after_its_maker_and_a_letter_without_its_value_is_read_again() {
    let mut rig = rig(1);
    let letters = rig.keep_dead_letters();
    rig.kafka.create_topic(&letters, 1, &[("max.message.bytes", "3000")]);
    let [wrap, split] = [
        json!({ "type": "jq", "id": "unwrap", "value": ".all" }),
        json!({ "type": "split", "format": "json_array" }),
    ];
    rig.pipeline["transforms"] =
        json!([wrap, split, { "type": "jq", "value": "if .n == 2 then error(\"two\") end" }]);
    let numbers = [r#"{"all":[{"n":1},{"n":2}]}"#.into(), "x".repeat(5000), "\x1b[2J".to_owned()]
        .map(|value| rig.kinesis.stream(|stream| stream.put("key", value.into_bytes())));
    let worker = rig.start();
    worker.wait_for_metric("dead_letters_total", 3);
    worker.stop();
    rig.tool("dlq show", &[]).expect(0, &["stored without its value", r"\u001b[2J"]);
    assert_eq!(rig.tool("dlq show", &["--json", "--limit", "1"]).json()["value"], r#"{"n":2}"#);

    rig.pipeline["transforms"] = json!([]);
    rig.tool("dlq replay", &[]).expect(1, &["made by the transform `split`"]);
    rig.pipeline["transforms"] = json!([split, wrap, split]);
    rig.tool("dlq replay", &[]).expect(1, &["giving it `id: split`"]);
    rig.pipeline["transforms"] = json!([wrap, split, { "type": "batch" }]);
    rig.tool("dlq replay", &[])
        .expect(1, &[&numbers[1], "3 letters: 1 records delivered, 2 rejected again"]);
    let delivered = rig.read(Isolation::Committed);
    assert!(delivered.len() == 2 && delivered[1].value.contains(r#"{"n":2}"#), "{delivered:?}");
    assert_eq!(delivered[1].timestamp, delivered[0].timestamp);
}

#[test]
fn dead_letters_are_chosen_by_reason_and_time_and_discarded_ones_stay_away() {
    let mut rig = rig(1);
    rig.keep_dead_letters();
    demand(&mut rig, 3);
    rig.kinesis.stream(|stream| stream.put("key", &b"junk"[..]));
    rig.start().wait_for_metric("dead_letters_total", 1);
    run(&mut rig, 0..4, 3);
    let shown = |rig: &Rig, flags: &[&str]| {
        let printed = rig.tool("dlq show", &[flags, &["--json"]].concat()).expect(0, &[]);
        printed.stdout.lines().filter(|line| line.contains("shardgate.")).count()
    };
    assert_eq!(shown(&rig, &["--from", "1h ago"]), 4);
    assert_eq!(shown(&rig, &["--reason", "TOO SMALL"]), 3);
    assert_eq!(shown(&rig, &["--to", "1h ago"]), 0);

    rig.tool("dlq discard", &[]).expect(2, &["--all"]);
    rig.tool("dlq discard", &["--all", "--dry-run"]).expect(0, &["would discard 4"]);
    rig.tool("dlq discard", &["--reason", "JSON"]).expect(0, &["discarded 1"]);
    assert_eq!(shown(&rig, &[]), 3);
    demand(&mut rig, 0);
    assert_eq!(counts(&rig, &["--to", "1h ago"]), [0, 0, 0]);
    assert_eq!(counts(&rig, &[]), [3, 3, 0]);
    assert_eq!(in_topic(&rig), [0, 1, 2, 3]);

    // A discard can be taken back.
    rig.pipeline["transforms"] = json!([]);
    assert_eq!(counts(&rig, &["--include-discarded"]), [1, 1, 0]);
    assert_eq!(counts(&rig, &["--include-discarded"]), [0, 0, 0]);
    assert_eq!(rig.read(Isolation::Committed).len(), 5);
}
