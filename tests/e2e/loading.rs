//! Loading the checkpoint topic, whatever state it is in.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;
use shardgate_api::{
    AnySink, CheckpointLog, Context, Entry, Holder, LogEvent, Registry, TransactionalSink,
};
use shardgate_connector_kafka::KafkaSinkConfig;
use shardgate_test_rig::{Isolation, Kafka, Rig, Stop, block_on, wait_until};

use crate::{PROGRAM, rig, rig_with_eager_compaction};

const FILLER_KEY: &str = r#"["claim","filler"]"#;
const TIMEOUT: Duration = Duration::from_secs(60);

/// A pipeline that has delivered 100 records and stopped. Its log ends in a commit marker.
fn stopped_after_a_run() -> Rig {
    let mut rig = rig(1);
    rig.put(100);
    let worker = rig.start();
    rig.finish(worker);
    rig
}

fn assert_resumes(rig: &mut Rig) {
    rig.put(100);
    let worker = rig.start();
    rig.finish(worker);
}

/// Runs `test` while the checkpoint topic keeps growing.
fn with_filler(rig: &mut Rig, test: impl FnOnce(&mut Rig)) {
    let (producer, topic): (BaseProducer, _) =
        (rig.kafka.config().create().unwrap(), rig.checkpoint_topic());
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                producer.send(BaseRecord::to(&topic).key(FILLER_KEY).payload("{}")).unwrap();
                producer.poll(Duration::from_millis(20));
            }
        });
        let _stop = Stop(&is_done);
        test(rig);
    });
}

#[test]
fn a_checkpoint_behind_an_open_transaction_is_waited_for() {
    let mut rig = rig(1);
    let first = rig.start();
    rig.put(10);
    rig.wait_for_all();
    let blocker = rig.kafka.open_transaction(&rig.name, &rig.checkpoint_topic(), FILLER_KEY, "{}");
    rig.put(100);
    rig.wait_for_all();
    first.kill();

    let mut log = rig.kafka.tail(&rig.checkpoint_topic(), Isolation::Uncommitted);
    let claims = |log: &[shardgate_test_rig::Message]| {
        log.iter().filter(|m| m.key.contains("task-0")).count()
    };
    let second = rig.start();
    wait_until("the second worker has claimed", || claims(log.poll()) == 2);
    // A worker that took the visible end for the true one would be running well within this time.
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(second.metric("records_read_total"), 0.0);
    blocker.commit_transaction(TIMEOUT).unwrap();
    rig.put(10);
    rig.finish(second);
}

#[test]
fn a_task_that_died_inside_its_commit_is_fenced_rather_than_waited_for() {
    let mut rig = rig(1);
    rig.pipeline["tasks"] = json!(4);
    assert_resumes(&mut rig);
    // Its transaction would stay open for ten minutes, and no task of the next run has its id.
    let _dead = rig.kafka.open_transaction(
        &rig.transactional_id(3),
        &rig.checkpoint_topic(),
        &rig.checkpoint_key(0),
        "junk",
    );
    rig.pipeline["tasks"] = json!(1);
    assert_resumes(&mut rig);
}

#[test]
fn loading_ends_on_a_log_that_ends_in_a_marker_or_in_aborted_data_or_keeps_growing() {
    let mut rig = stopped_after_a_run();
    assert_resumes(&mut rig);

    let rewound = rig.checkpoints(0).remove(0).value.to_string();
    let aborted = rig.kafka.open_transaction(
        &rig.name,
        &rig.checkpoint_topic(),
        &rig.checkpoint_key(0),
        &rewound,
    );
    aborted.abort_transaction(TIMEOUT).unwrap();
    assert_resumes(&mut rig);

    with_filler(&mut rig, assert_resumes);
}

#[test]
fn a_compacted_log_resumes_and_keeps_its_ends_and_generations() {
    let mut rig = rig_with_eager_compaction(1);
    assert_resumes(&mut rig);
    rig.kinesis.stream(|stream| stream.split(0));
    rig.pipeline["tasks"] = json!(2);
    assert_resumes(&mut rig);

    with_filler(&mut rig, |rig| {
        wait_until("the log is compacted", || {
            (0..3).all(|shard| rig.checkpoints(shard).len() == 1)
        });
        assert_resumes(rig);
    });
    assert_eq!(rig.generations(), ["1 changing", "1 ready", "2 changing", "2 ready"]);
}

#[test]
fn loading_ends_although_compaction_has_removed_the_claim() {
    let mut rig = rig_with_eager_compaction(1);
    let store = store_of(&rig);
    block_on(async {
        store.set_up().await.unwrap();
        let mut overtaken = store.claim(Holder::Task(0)).await.unwrap();
        store.claim(Holder::Task(0)).await.unwrap();
        std::thread::scope(|scope| drop(scope.spawn(|| compact_to_one_claim(&mut rig))));
        load(&mut *overtaken.log.replay()).await;
        load(&mut *overtaken.log).await;
    });
}

fn store_of(rig: &Rig) -> Arc<dyn TransactionalSink> {
    let registry = Registry::default().transactional_sink::<KafkaSinkConfig>();
    let sink = registry.build_sink(&rig.pipeline["sink"], &Context::new(&rig.cluster, &rig.name));
    let Ok(AnySink::Transactional(store)) = sink else { panic!("it holds checkpoints") };
    store
}

/// The keys that the log yields before it is loaded.
async fn load(log: &mut dyn CheckpointLog) -> Vec<String> {
    let read = async {
        let mut keys = Vec::new();
        while let LogEvent::Entry(entry) = log.next().await.unwrap() {
            keys.push(String::from_utf8(entry.key).unwrap());
        }
        keys
    };
    tokio::time::timeout(TIMEOUT, read).await.expect("loading ends")
}

fn entry(key: &str) -> Vec<Entry> {
    vec![Entry::new(key.into(), Some(b"{}".into()))]
}

#[test]
fn a_task_that_joins_a_loaded_view_waits_for_what_was_committed_before_its_claim() {
    let rig = rig(1);
    let store = store_of(&rig);
    block_on(async {
        store.set_up().await.unwrap();
        let mut first = store.claim(Holder::Task(0)).await.unwrap();
        load(&mut *first.log).await;
        let blocker =
            rig.kafka.open_transaction(&rig.name, &rig.checkpoint_topic(), FILLER_KEY, "{}");
        first.transaction.commit(entry("hidden")).await.unwrap();

        let mut second = store.claim(Holder::Task(1)).await.unwrap();
        let early = tokio::time::timeout(Duration::from_secs(2), second.log.next()).await;
        assert!(early.is_err(), "{early:?}");
        blocker.commit_transaction(TIMEOUT).unwrap();
        assert_eq!(load(&mut *second.log).await, ["hidden"]);
    });
}

#[test]
fn a_checkpoint_topic_that_was_created_again_is_read_anew() {
    let rig = rig(1);
    let (store, topic) = (store_of(&rig), rig.checkpoint_topic());
    block_on(async {
        store.set_up().await.unwrap();
        store.claim(Holder::Task(0)).await.unwrap().transaction.commit(entry("old")).await.unwrap();
        let mut before = store.claim(Holder::Task(0)).await.unwrap();
        assert_eq!(load(&mut *before.log).await, ["old"]);

        let recreate = || {
            rig.kafka.delete_topics(&[&topic]);
            wait_until("the topic is gone", || !rig.topics().contains(&topic));
            rig.kafka.create_topic(&topic, 1, &[("cleanup.policy", "compact")]);
            (0..20).for_each(|_| rig.kafka.produce(&topic, "new", "{}"));
        };
        std::thread::scope(|scope| drop(scope.spawn(recreate)));
        let mut after = store.claim(Holder::Task(1)).await.unwrap();
        assert_eq!(load(&mut *after.log).await, ["new"]);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn idle_pipelines_with_long_logs_share_a_consumer_and_still_follow_a_reshard() {
    const PIPELINES: usize = 4;
    let mut rig = rig(1);
    let pipelines = rig.copy_pipeline(PIPELINES);
    (1..=PIPELINES).for_each(|stream| rig.put_in(stream, 0, 1));
    let worker = rig.start();
    rig.wait_for_all();
    worker.stop();
    pipelines.iter().for_each(|pipeline| rig.lengthen_log(pipeline));

    (1..=PIPELINES).for_each(|stream| rig.put_in(stream, 0, 1));
    let worker = rig.start();
    rig.wait_for_all();
    let threads = |name| worker.process.threads_named(name);
    let clients = threads("rdk:main");
    wait_until("the readers share a consumer, and no task has a thread", || {
        threads("rdk:main") <= clients - (PIPELINES - 1)
            && threads("kafka-follower") + threads("kafka-producer") == 0
    });

    // A task reads a child shard only after it has read the parent's end from the log.
    for stream in 1..=PIPELINES {
        rig.kinesis.stream_at(stream, |stream| stream.split(0));
        rig.put_in(stream, 1, 1);
    }
    rig.wait_for_all();
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    rig.finish(worker);
}

#[test]
fn a_long_run_of_commit_markers_is_read_once_and_fences_no_task() {
    let mut rig = Rig::new(PROGRAM, Kafka::without_compaction(), 4);
    rig.pipeline["tasks"] = json!(4);
    assert_resumes(&mut rig);
    let topic = rig.checkpoint_topic();
    let log = rig.kafka.read(&topic, Isolation::Committed);
    rig.kafka.repeat_last_marker(&topic, 1_000_000);

    rig.put(100);
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "RUNNING", 4);
    rig.wait_for_all();
    // The reader that writes a snapshot comes and goes.
    wait_until("one reader is left", || worker.process.threads_named("kafka-follower") <= 1);
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    rig.finish(worker);
    // Each task has claimed once, and nobody has set out to make a generation.
    let mut claims: Vec<_> = rig.kafka.read(&topic, Isolation::Committed).split_off(log.len());
    claims.retain(|message| message.key.contains("claim") && !message.key.contains("snapshot"));
    assert_eq!(claims.len(), 4, "{claims:?}");
}

#[test]
fn a_task_that_restarts_behind_an_open_transaction_fences_no_healthy_task() {
    let mut rig = rig(2);
    rig.pipeline["tasks"] = json!(2);
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "RUNNING", 2);
    let mut states = rig.kafka.tail("__transaction_state", Isolation::Uncommitted);
    let blocker = rig.kafka.open_transaction(&rig.name, &rig.checkpoint_topic(), FILLER_KEY, "{}");
    let observer = format!("{}.{}.observer", rig.cluster, rig.name);

    worker.call("POST", &format!("/connectors/{}/tasks/0/restart", rig.name), &json!(null));
    wait_until("the task has tried to unblock the log", || {
        states.poll().iter().any(|state| state.key.ends_with(&observer))
    });
    // One of these shards is the other task's, which goes on meanwhile.
    (0..2).for_each(|shard| rig.put_in(0, shard, 1));
    rig.tail(Isolation::Committed).wait_for(1);
    blocker.commit_transaction(TIMEOUT).unwrap();
    rig.wait_for_all();
    (0..2).for_each(|shard| rig.put_in(0, shard, 1));
    rig.wait_for_all();
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    rig.finish(worker);
}

#[test]
fn a_copy_of_the_checkpoints_whose_keys_were_encoded_anew_resets_nothing() {
    let mut rig = stopped_after_a_run();
    let log = rig.kafka.read(&rig.checkpoint_topic(), Isolation::Committed);
    let copy = format!("{}-copy", rig.name);
    rig.kafka.create_topic(&copy, 1, &[("cleanup.policy", "compact")]);
    for entry in log {
        rig.kafka.produce(&copy, &json!(entry.key).to_string(), &entry.value);
    }
    rig.worker_file["names"] = json!({ "checkpoint_topic": "{pipeline}-copy" });
    assert!(rig.start().wait_for_failure().contains("with its keys unchanged"));
    assert_eq!(rig.read(Isolation::Uncommitted).len(), 100);
}

#[test]
fn foreign_records_and_a_later_release_s_additions_are_skipped() {
    let mut rig = stopped_after_a_run();
    let topic = rig.checkpoint_topic();
    rig.kafka.produce(&topic, "hello", "a secret");
    rig.kafka.produce(&topic, r#"["_index",0]"#, r#"{"version":1}"#);
    rig.edit_checkpoint(0, |checkpoint| checkpoint["_hint"] = json!([1]));
    rig.put(10);
    let worker = rig.start();
    rig.wait_for_all();
    assert_eq!(worker.log().matches("another program has written").count(), 1);

    rig.kafka.produce(&topic, "hello again", "a secret");
    wait_until("the running task has met it", || {
        worker.log().matches("another program has written").count() == 2
    });
    rig.put(10);
    assert!(!worker.log().contains("hello") && !worker.log().contains("a secret"));
    rig.finish(worker);
}

fn compact_to_one_claim(rig: &mut Rig) {
    with_filler(rig, |rig| {
        wait_until("one claim is left", || {
            let log = rig.kafka.read(&rig.checkpoint_topic(), Isolation::Committed);
            log.iter().filter(|entry| entry.key.contains("task-0")).count() == 1
        });
    });
}

#[test]
fn a_checkpoint_that_cannot_be_read_stops_the_task_and_resets_nothing() {
    let mut rig = stopped_after_a_run();
    let good = rig.checkpoints(0).pop().unwrap().value;
    let with = |key: &str, value| {
        let mut changed = good.clone();
        changed[key] = value;
        changed.to_string()
    };
    for (damaged, cause) in [
        ("{\"version\":1,\"sta".to_owned(), "EOF"),
        (with("version", json!(3)), "format version 3"),
        (with("position", json!({})), "sequence_number"),
    ] {
        rig.kafka.produce(&rig.checkpoint_topic(), &rig.checkpoint_key(0), &damaged);
        let worker = rig.start();
        let error = worker.wait_for_failure();
        assert!(error.contains("shardId-000000000000") && error.contains(cause), "{error}");
        assert_eq!(worker.metric("records_read_total"), 0.0);
    }

    rig.kafka.produce(&rig.checkpoint_topic(), &rig.checkpoint_key(0), &good.to_string());
    assert_resumes(&mut rig);
}

#[test]
fn a_checkpoint_topic_that_would_forget_is_refused() {
    let mut rig = rig(1);
    rig.kafka.create_topic(&rig.checkpoint_topic(), 1, &[("cleanup.policy", "compact,delete")]);
    assert!(rig.start().wait_for_failure().contains("Set cleanup.policy=compact"));
}
