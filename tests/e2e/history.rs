//! A pipeline never starts afresh, or from older checkpoints, by accident.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Postgres, Rig, Worker, wait_until};

use crate::local::{append, text_below, wait_for_text, without_servers};
use crate::postgres::into_table;
use crate::rig;

/// `check` and a worker both refuse the pipeline with these words.
#[track_caller]
fn assert_refused(rig: &mut Rig, words: &[&str]) {
    rig.tool("check", &[]).expect(1, words);
    let worker = rig.start();
    let error = worker.wait_for_failure();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
    worker.stop();
}

fn run_through(rig: &mut Rig, count: usize) {
    rig.put(count);
    let worker = rig.start();
    rig.finish(worker);
}

/// A worker on another machine has only what the cluster's topics say.
fn forget_local_history(rig: &Rig) {
    fs::remove_dir_all(rig.folder().join(".shardgate")).unwrap();
}

fn delete_checkpoints(rig: &Rig) {
    rig.kafka.delete_topics(&[&rig.checkpoint_topic()]);
    wait_until("the topic is gone", || !rig.topics().contains(&rig.checkpoint_topic()));
}

fn copy_folder(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-aT").args([from, to]).status().unwrap().success());
}

#[test]
fn without_its_checkpoint_topic_a_pipeline_stops_until_offsets_are_imported() {
    let mut rig = rig(2);
    run_through(&mut rig, 20);
    let export = rig.folder().join("export");
    fs::write(&export, rig.tool("offsets export", &["--format", "json"]).json().to_string())
        .unwrap();
    delete_checkpoints(&rig);
    forget_local_history(&rig);
    // The second time, the first worker has left an empty topic.
    for _ in 0..2 {
        assert_refused(&mut rig, &["has run before", "offsets import", "offsets reset"]);
    }
    rig.tool("offsets import", &["--from", export.to_str().unwrap()]).expect(0, &[]);
    rig.tool("check", &[]).expect(0, &[]);
    run_through(&mut rig, 5);
}

#[test]
fn neither_a_restart_nor_deleting_the_pipeline_gets_past_lost_checkpoints_but_a_reset_does() {
    let mut rig = rig(1);
    let (config, route) = (rig.without_files(), format!("/connectors/{}", rig.name));
    let worker = rig.start();
    let call = |method, path: &str, body: &Value| {
        wait_until("the API takes the call", || {
            worker.call(method, &format!("{route}{path}"), body).0 < 300
        });
    };
    let wait_for_refusal = || {
        wait_until("it is refused", || {
            worker.status(&rig.name).to_string().contains("has run before")
        })
    };
    rig.kinesis.stream(|stream| stream.put("key", &b"1"[..]));
    call("PUT", "/config", &config);
    rig.tail(Isolation::Committed).wait_for(1);
    delete_checkpoints(&rig);
    call("POST", "/restart?includeTasks=true", &Value::Null);
    wait_for_refusal();

    call("DELETE", "", &Value::Null);
    // The worker fences a deleted pipeline a few seconds later.
    let claims = || rig.kafka.read(&rig.checkpoint_topic(), Isolation::Committed).len();
    let before = claims();
    wait_until("it is fenced", || claims() > before);
    call("PUT", "/config", &config);
    wait_for_refusal();
    assert_eq!(rig.read(Isolation::Committed).len(), 1);

    call("PUT", "/stop", &Value::Null);
    call("DELETE", "/offsets", &Value::Null);
    call("PUT", "/resume", &Value::Null);
    rig.tail(Isolation::Committed).wait_for(2);
}

#[test]
fn a_renamed_pipeline_stops_until_it_takes_over_offsets_state_and_letters_and_so_does_the_way_back()
{
    let mut rig = rig(2);
    rig.pipeline["tasks"] = json!(2);
    rig.pipeline["transforms"] = json!([
        { "type": "jq", "when": "$key == \"bad\"", "value": "error(\"bad\")" },
        { "type": "dedupe", "by": "$text", "ttl": "1h" },
    ]);
    rig.keep_dead_letters();
    let repeat = |rig: &Rig| rig.kinesis.stream(|stream| stream.put("twice", &b"same"[..]));
    rig.kinesis.stream(|stream| stream.put("bad", &b"{}"[..]));
    repeat(&rig);
    rig.ledger.expect("twice", "same");
    run_through(&mut rig, 100);
    forget_local_history(&rig);

    let old = rig.name.clone();
    rig.pipeline["name"] = json!("new");
    assert_refused(&mut rig, &[&format!("renamed_from: {old}"), "offsets reset"]);
    rig.pipeline["renamed_from"] = json!("misspelt");
    assert_refused(&mut rig, &["`misspelt`, but it has no checkpoints"]);
    rig.pipeline["renamed_from"] = json!(old);
    rig.tool("check", &[]).expect(0, &[]);
    for _ in 0..2 {
        repeat(&rig);
        run_through(&mut rig, 100);
    }
    rig.tool("dlq show", &[]).expect(0, &["1 waiting"]);

    (rig.pipeline["name"], rig.pipeline["renamed_from"]) = (json!("third"), json!("new"));
    rig.tool("offsets export", &["--format", "json"]).expect(0, &["sequence_number"]);
    run_through(&mut rig, 100);
    rig.tool("dlq show", &[]).expect(0, &["1 waiting"]);

    (rig.pipeline["name"], rig.pipeline["renamed_from"]) = (json!(old), Value::Null);
    assert_refused(&mut rig, &["renamed to `new`", "renamed_from: new"]);
    rig.pipeline["renamed_from"] = json!("third");
    repeat(&rig);
    run_through(&mut rig, 100);
}

#[test]
fn a_name_with_checkpoints_of_its_own_takes_over_no_others() {
    let mut rig = rig(1);
    let first = rig.name.clone();
    run_through(&mut rig, 5);
    rig.pipeline["name"] = json!("second");
    rig.tool("offsets reset", &["--to", "latest"]).expect(0, &[]);
    run_through(&mut rig, 5);
    (rig.pipeline["name"], rig.pipeline["renamed_from"]) = (json!(first), json!("second"));
    assert_refused(&mut rig, &["checkpoints of its own"]);
}

#[test]
fn checkpoints_from_before_a_replay_do_not_let_it_repeat_the_letters() {
    let mut rig = rig(1);
    rig.keep_dead_letters();
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": "error(\"no\")" }]);
    rig.kinesis.stream(|stream| stream.put("key", &b"{}"[..]));
    let worker = rig.start();
    worker.wait_for_metric("dead_letters_total", 1);
    worker.stop();
    let backup = rig.kafka.back_up(&rig.checkpoint_topic());
    rig.pipeline["transforms"] = json!([]);
    rig.tool("dlq replay", &[]).expect(0, &["1 records delivered"]);
    rig.kafka.restore(&rig.checkpoint_topic(), &backup);
    rig.tool("dlq replay", &[]).expect(1, &["gone back in time"]);
    assert_eq!(rig.read(Isolation::Committed).len(), 1);
}

#[test]
fn in_a_rolling_deploy_the_new_name_takes_over_from_a_worker_that_still_runs_the_old() {
    let mut rig = rig(2).clustered();
    let old = rig.start();
    rig.put(50);
    rig.wait_for_all();
    rig.pipeline["name"] = json!("new");
    let refused = rig.start();
    assert!(refused.wait_for_failure().contains("renamed_from"));
    refused.stop();

    rig.pipeline["renamed_from"] = json!(rig.name);
    let new = rig.start();
    wait_until("the old name has stopped", || {
        rig.put(3);
        old.log().contains("was renamed to `new`")
    });
    old.stop();
    rig.put(50);
    rig.finish(new);
}

#[test]
fn a_second_pipeline_with_the_same_source_and_sink_runs_beside_the_first() {
    let mut rig = rig(1);
    run_through(&mut rig, 10);
    let (mut second, file) = (rig.pipeline.clone(), rig.folder().join("both.yaml"));
    second["name"] = json!("second");
    fs::write(&file, format!("{}\n---\n{second}\n", rig.pipeline)).unwrap();
    rig.paths = Some(vec![file]);
    let _worker = rig.start();
    rig.tail(Isolation::Committed).wait_for(20);
}

#[test]
fn another_store_or_a_deleted_folder_stops_the_pipeline() {
    let mut rig = rig(1);
    let (input, lake) = without_servers(&mut rig, "1\n");
    let run_until = |rig: &mut Rig, text| {
        let worker = rig.start();
        wait_for_text(&lake, text);
        worker.stop();
    };
    run_until(&mut rig, "1\n");
    let folder = rig.pipeline["checkpoints"].clone();
    rig.pipeline["checkpoints"] = json!({ "brokers": rig.kafka.brokers });
    assert_refused(&mut rig, &["They were in the file", "and the topic"]);
    rig.tool("offsets reset", &["--to", "start"]).expect(0, &[]);
    append(&input, "2\n");
    run_until(&mut rig, "1\n1\n2\n");

    rig.pipeline["checkpoints"] = folder;
    assert_refused(&mut rig, &["gone back in time"]);
    fs::remove_dir_all(rig.folder().join("checkpoints")).unwrap();
    assert_refused(&mut rig, &["checkpoints are missing"]);
    assert_eq!(text_below(&lake), "1\n1\n2\n");
}

#[test]
fn a_worker_without_kafka_or_a_lasting_folder_notices_a_new_name_in_postgres() {
    let postgres = Postgres::started();
    postgres.query("CREATE TABLE t (id int)");
    let mut rig = into_table(&postgres, &[r#"{"id":1}"#]);
    let worker = rig.start();
    postgres.wait_for("t", 1);
    worker.stop();
    forget_local_history(&rig);
    rig.pipeline["name"] = json!("new");
    assert_refused(&mut rig, &["renamed_from"]);
    rig.pipeline["renamed_from"] = json!(rig.name);
    append(&rig.folder().join("in.jsonl"), "{\"id\":2}\n");
    let _worker = rig.start();
    postgres.wait_for("t WHERE id = 2", 1);
    assert_eq!(postgres.count("t"), 2);
}

#[test]
fn an_older_copy_of_the_checkpoint_folder_stops_the_pipeline_until_it_is_accepted() {
    let mut rig = rig(1);
    let (input, lake) = without_servers(&mut rig, "1\n");
    let [store, backup] = ["checkpoints", "backup"].map(|name| rig.folder().join(name));
    let worker = rig.start();
    wait_for_text(&lake, "1\n");
    worker.stop();
    copy_folder(&store, &backup);
    let worker = rig.start();
    append(&input, "2\n");
    wait_for_text(&lake, "1\n2\n");
    worker.wait_for_metric("records_committed_total", 1);

    fs::remove_dir_all(&store).unwrap();
    copy_folder(&backup, &store);
    append(&input, "3\n");
    assert!(worker.wait_for_failure().contains("offsets accept"));
    worker.stop();
    assert_refused(&mut rig, &["gone back in time"]);
    assert_eq!(text_below(&lake), "1\n2\n");

    rig.tool("offsets accept", &[]).expect(0, &[]);
    let _worker = rig.start();
    wait_for_text(&lake, "1\n2\n2\n3\n");
}

#[test]
fn an_older_copy_of_the_checkpoint_topic_stops_the_pipeline_and_the_newest_copy_does_not() {
    let mut rig = rig(1);
    let topic = rig.checkpoint_topic();
    run_through(&mut rig, 10);
    let old = rig.kafka.back_up(&topic);
    run_through(&mut rig, 10);
    let newest = rig.kafka.back_up(&topic);
    forget_local_history(&rig);
    rig.kafka.restore(&topic, &old);
    assert_refused(&mut rig, &["gone back in time"]);
    rig.kafka.restore(&topic, &newest);
    run_through(&mut rig, 10);
}

#[test]
fn a_worker_whose_variables_name_another_topic_leaves_the_tasks_to_the_others() {
    let mut rig = rig(4).clustered();
    let (own, other) = (rig.name.clone(), format!("{}.other", rig.name));
    rig.pipeline["tasks"] = json!(4);
    rig.sink(json!({ "topic": "${TOPIC}" }));
    let first = rig.start_with(&[("TOPIC", &own)]);
    first.wait_until_ready();
    let second = rig.start_with(&[("TOPIC", &other)]);
    second.wait_for_log("name another source or destination");
    let has_all_tasks = |worker: &Worker| {
        worker.wait_for_state(&own, "RUNNING", 4).iter().all(|id| *id == worker.id())
    };
    wait_until("the first has all tasks", || has_all_tasks(&first));
    assert_eq!(second.get("/readyz").0, 503);
    rig.put(200);
    rig.finish(first);
    second.stop();

    rig.pipeline["revision"] = json!(1);
    rig.put(1);
    let _worker = rig.start_with(&[("TOPIC", &other)]);
    assert_eq!(rig.kafka.tail(&other, Isolation::Committed).wait_for(1).len(), 1);
}

#[test]
fn a_store_is_never_taken_from_another_pipeline() {
    let mut rig = rig(1);
    let (neighbour, file) = (rig.pipeline.clone(), rig.folder().join("both.yaml"));
    (rig.pipeline["name"], rig.pipeline["sink"]) = (json!("printing"), json!({ "type": "stdout" }));
    fs::write(&file, format!("{neighbour}\n---\n{}\n", rig.pipeline)).unwrap();
    let mut validate = Command::new(&rig.program);
    shardgate_test_rig::Running::start(validate.arg("validate").arg(file))
        .finish()
        .expect(2, &["no Kafka is named"]);
}
