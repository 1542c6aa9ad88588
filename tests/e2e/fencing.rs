//! Workers that each believe that a task is theirs, and changes of generation.

use serde_json::json;
use shardgate_kafka::{Brokers, Connection, Loading, Properties, Table};
use shardgate_test_rig::{
    END_TXN, Gate, Isolation, Kafka, Keep, Rig, Worker, block_on, wait_until,
};

use crate::{PROGRAM, rig, rig_with_broker};

/// Starts a worker, and freezes it while each of `tasks` tasks has records in an open transaction.
fn freeze_in_a_transaction(rig: &mut Rig, tasks: u32) -> Worker {
    rig.pipeline["tasks"] = json!(tasks);
    rig.put(200);
    rig.close_gate(Gate::HoldRecords);
    let worker = rig.start_gated();
    for task in 0..tasks {
        worker.wait_for_log(&format!("task-{task} is held"));
    }
    worker.process.freeze();
    rig.open_gate(Gate::HoldRecords);
    worker
}

/// Lets another worker deliver everything and stop. The frozen one then wakes and carries on.
fn take_over_and_wake(rig: &mut Rig, frozen: Worker, before_waking: impl FnOnce(&Rig)) {
    rig.put(100);
    let successor = rig.start();
    rig.finish(successor);
    before_waking(rig);

    frozen.process.thaw();
    frozen.wait_for_metric("task_restarts_total", 1);
    rig.put(100);
    rig.finish(frozen);
}

#[test]
fn a_worker_that_wakes_after_a_takeover_commits_nothing_from_memory() {
    let mut rig = rig(1);
    let frozen = freeze_in_a_transaction(&mut rig, 1);
    take_over_and_wake(&mut rig, frozen, |_| ());
}

#[test]
fn an_expired_transactional_id_neither_revives_a_zombie_nor_stalls_an_idle_task() {
    let expiry = [
        "transactional.id.expiration.ms=2000",
        "transaction.remove.expired.transaction.cleanup.interval.ms=200",
    ];
    let mut rig = rig_with_broker(1, &expiry);
    let frozen = freeze_in_a_transaction(&mut rig, 1);
    take_over_and_wake(&mut rig, frozen, |rig| {
        rig.kafka.wait_until_forgotten(&rig.transactional_id(0))
    });

    let idle = rig.start();
    idle.wait_until_ready();
    rig.kafka.wait_until_forgotten(&rig.transactional_id(0));
    rig.put(1);
    idle.wait_for_metric("task_restarts_total", 1);
    rig.finish(idle);
}

#[test]
fn a_task_that_was_removed_while_frozen_cannot_commit_when_it_wakes() {
    let mut rig = rig(4);
    // Only fencing ends its transactions.
    rig.sink(json!({ "properties": { "transaction.timeout.ms": 600_000 } }));
    let frozen = freeze_in_a_transaction(&mut rig, 4);
    rig.pipeline["tasks"] = json!(2);
    let successor = rig.start();
    rig.finish(successor);

    frozen.process.thaw();
    // It takes the new definition, and later its own again, since no other worker is left.
    wait_until("it has the new definition", || frozen.log().matches("\"loaded\"").count() > 1);
    rig.put(100);
    rig.finish(frozen);
    assert_eq!(rig.generations()[..4], ["1 changing", "1 ready", "2 changing", "2 ready"]);
}

/// Lets a commit request arrive once more while 10 records are in the next transaction, and then crashes.
pub fn repeat_a_commit_request(keep: Keep) -> Rig {
    let (kafka, proxy) = Kafka::behind_proxy();
    let mut rig = Rig::new(PROGRAM, kafka, 1);
    rig.sink(json!({ "brokers": proxy.address }));
    let worker = rig.start_gated();
    rig.put(10);
    worker.wait_for_metric("records_committed_total", 10);
    proxy.keep_next(END_TXN, keep);
    rig.put(10);
    rig.wait_for_all();

    rig.close_gate(Gate::HoldRecords);
    rig.put(10);
    worker.wait_for_log("is held");
    proxy.release().expect("the broker answers the request");
    worker.kill();
    rig
}

#[test]
fn a_commit_request_that_arrives_during_the_next_transaction_ends_nothing() {
    let mut rig = repeat_a_commit_request(Keep::Original);
    let worker = rig.start();
    rig.put(10);
    rig.finish(worker);
}

#[test]
fn a_write_to_a_cluster_s_topic_that_arrives_late_undoes_no_later_one() {
    const PRODUCE: u8 = 0;
    let (_kafka, proxy) = Kafka::behind_proxy();
    let brokers = Brokers::Text(proxy.address.clone());
    let connection = Connection::new(brokers, None, None, Properties::default()).unwrap();
    block_on(async {
        let spec = shardgate_kafka::TopicSpec::compacted("table", &Default::default());
        let table = Table::open(&connection, &spec, "group", true, Loading::Whole).await.unwrap();
        proxy.keep_next(PRODUCE, Keep::Original);
        for state in ["paused", "running"] {
            table.write(vec![("state".into(), Some(state.into()))]).await.unwrap();
        }
        proxy.release().expect("the broker answers the request");
        table.sync().await.unwrap();
        assert_eq!(table.contents().borrow().cells["state"].value, "running");
    });
}

#[test]
fn two_live_workers_take_turns_without_loss_or_repeat() {
    let mut rig = rig(4);
    rig.pipeline["tasks"] = json!(2);
    // Longer than any turn.
    rig.pipeline["commit"] = json!({ "interval": "10m" });
    let workers = [rig.start(), rig.start()];
    wait_until("each has delivered, and been fenced", || {
        rig.put(20);
        workers.iter().all(|w| {
            w.metric("records_committed_total") > 0.0 && w.metric("task_restarts_total") >= 4.0
        })
    });
    assert!(workers.iter().any(|worker| worker.log().contains("fenced, by another worker")));
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(200);
    drop(workers);

    rig.pipeline["commit"] = json!({});
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_change_whose_maker_died_is_finished_by_the_next_worker_with_its_pinned_start() {
    let mut rig = rig(2);
    rig.pipeline["source"]["start"] = json!("latest");
    rig.close_gate(Gate::HoldReady);
    let maker = rig.start_gated();
    maker.wait_for_log("is held");
    rig.put(100);
    maker.kill();
    assert_eq!(rig.generations(), ["1 changing"]);

    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.generations(), ["1 changing", "1 ready"]);
}

#[test]
fn a_paused_pipeline_is_ready_and_touches_nothing() {
    let mut rig = rig(1);
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
    rig.put(10);

    rig.pipeline["state"] = json!("paused");
    let paused = rig.start();
    paused.wait_until_ready();
    assert_eq!(paused.metric_where("task_state", "\"paused\""), 1.0);
    paused.stop();
    assert_eq!(rig.read(Isolation::Uncommitted).len(), 10);
}
