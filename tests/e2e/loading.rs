//! Loading the checkpoint topic, whatever state it is in.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;
use shardgate_api::{AnySink, Context, Holder, LogEvent, Registry};
use shardgate_connector_kafka::KafkaSinkConfig;
use shardgate_test_rig::{Isolation, Rig, Stop, block_on, wait_until};

use crate::{rig, rig_with_eager_compaction};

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
        log.iter().filter(|m| m.key.contains("generations")).count()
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
    let registry = Registry::default().transactional_sink::<KafkaSinkConfig>();
    let sink = registry.build_sink(&rig.pipeline["sink"], &Context::new(&rig.cluster, &rig.name));
    let Ok(AnySink::Transactional(store)) = sink else { panic!("it holds checkpoints") };
    block_on(async {
        store.set_up().await.unwrap();
        let mut overtaken = store.claim(Holder::Task(0)).await.unwrap();
        store.claim(Holder::Task(0)).await.unwrap();
        std::thread::scope(|scope| drop(scope.spawn(|| compact_to_one_claim(&mut rig))));
        let loaded =
            async { while !matches!(overtaken.log.next().await.unwrap(), LogEvent::Loaded) {} };
        tokio::time::timeout(TIMEOUT, loaded).await.expect("loading ends");
    });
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
        (with("version", json!(2)), "format version 2"),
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
