//! The last release's binary and this build, on the same checkpoints.

use std::sync::Mutex;
use std::time::Duration;

use serde_json::json;
use shardgate_test_rig::{
    Isolation, Kafka, NO_COMPACTION, Postgres, Rig, Service, Worker, commits_in, release_program,
    wait_until,
};

use crate::PROGRAM;
use crate::cluster::{under_load, wait_for_spread};

/// The next worker to start is the release's.
fn release_rig(kafka: Kafka, shards: usize) -> Rig {
    kafka.set_service(Service::SelfManaged);
    let mut rig = Rig::new(PROGRAM, kafka, shards);
    rig.program = release_program();
    rig
}

fn own_broker() -> Kafka {
    let mut kafka = Kafka::own(&[]);
    kafka.start();
    kafka
}

fn has_format_2(rig: &Rig) -> bool {
    let log = rig.kafka.read(&rig.checkpoint_topic(), Isolation::Committed);
    log.iter().any(|record| record.key.starts_with(r#"["start","#))
}

#[test]
fn a_rolling_upgrade_under_load_and_kills_loses_and_repeats_nothing_and_fails_no_task() {
    let mut rig = release_rig(own_broker(), 6).clustered();
    rig.pipeline["tasks"] = json!(6);
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": "$text", "ttl": "1h" }]);
    let (name, topic, status) =
        (rig.name.clone(), rig.checkpoint_topic(), format!("{}.status", rig.cluster));
    let [first, second, third] = [(); 3].map(|()| rig.start());
    let rig = Mutex::new(rig);
    let start = |is_release: bool| {
        let mut rig = rig.lock().unwrap();
        rig.program = if is_release { release_program() } else { PROGRAM.into() };
        rig.start_with(&[("RUST_LOG", "info,shardgate_log=debug")])
    };
    let kill = |worker: Worker| {
        assert!(!worker.log().contains("\"ERROR\""), "{}", worker.log());
        worker.kill();
    };

    let last = under_load(&rig, || {
        wait_for_spread(&name, 6, &[&first, &second, &third]);
        kill(first);
        let new = start(false);
        wait_for_spread(&name, 6, &[&new, &second, &third]);
        rig.lock().unwrap().kinesis.stream(|stream| _ = stream.split(0));

        // The release passes over the snapshots, also when it starts anew.
        [&topic, &status].into_iter().for_each(|topic| rig.lock().unwrap().kafka.lengthen(topic));
        wait_until("both snapshots are stored", || {
            new.log().matches("stored a snapshot").count() >= 2
        });
        kill(second);
        let old = start(true);
        wait_for_spread(&name, 6, &[&old, &new, &third]);
        rig.lock().unwrap().kinesis.stream(|stream| _ = stream.merge(2, 3));

        // What the release has written after the snapshot is loaded with it.
        kill(new);
        let new = start(false);
        wait_for_spread(&name, 6, &[&old, &new, &third]);
        new.wait_for_log("reading a snapshot");
        kill(third);
        kill(old);
        wait_for_spread(&name, 6, &[&new]);
        new
    });
    let rig = rig.into_inner().unwrap();
    assert_eq!(rig.generations(), ["1 changing", "1 ready"]);
    assert!(!has_format_2(&rig));
    rig.finish(last);
}

#[test]
fn a_migration_during_the_rollout_stops_the_release_s_tasks_only_until_their_worker_is_replaced() {
    let mut rig = release_rig(own_broker(), 4).clustered();
    let topic = rig.read_from_kafka(&Kafka::shared(), 4);
    rig.source(json!({ "topics": null, "pattern": format!("{topic}.*") }));
    rig.pipeline["tasks"] = json!(4);
    let (source, old) = (Kafka::shared(), rig.start());
    rig.produce(&source, &topic, 100);
    rig.wait_for_all();
    rig.program = PROGRAM.into();
    let new = rig.start();
    wait_for_spread(&rig.name, 4, &[&old, &new]);

    // The release is frozen so that this build is the one to meet the new topic.
    old.process.freeze();
    source.create_topic(&format!("{topic}2"), 1, &[]);
    source.produce(&format!("{topic}2"), "late", &rig.ledger.next("late"));
    rig.wait_for_all();
    assert!(has_format_2(&rig) && new.log().contains("now in format 2"));
    old.process.thaw();
    rig.produce(&source, &topic, 100);
    assert!(old.wait_for_failure().contains("Nothing was reset"));

    old.stop();
    rig.finish(new);
}

/// The release fixes `latest` and delivers a record. Its other shard has no position, so a start that
/// the migration had lost or moved would show there. `delivered` returns the values in the sink.
fn assert_migrates(rig: &mut Rig, delivered: impl Fn(&Rig, &Worker) -> Vec<String>) {
    let put = |rig: &Rig, shard, value: &str| {
        rig.kinesis.stream(|stream| stream.put_in(shard, "key", value.as_bytes()))
    };
    let run_until = |rig: &mut Rig, value: &str| {
        let worker = rig.start();
        wait_until(&format!("{value} is delivered"), || {
            delivered(rig, &worker).iter().any(|found| found == value)
        });
        worker.wait_for_metric("records_committed_total", 1);
        assert_eq!(worker.metric("records_committed_total"), 1.0);
        worker.stop();
    };
    rig.source(json!({ "start": "latest" }));
    (0..3).for_each(|shard| _ = put(rig, shard, "\"too early\""));
    std::thread::sleep(Duration::from_millis(5));
    let worker = rig.start();
    worker.wait_until_ready();
    worker.stop();
    put(rig, 0, "1");
    run_until(rig, "1");

    rig.program = PROGRAM.into();
    for (shard, value, tasks) in [(0, "2", 1), (1, "3", 2), (2, "4", 3)] {
        put(rig, shard, value);
        if tasks > 1 {
            rig.pipeline["tasks"] = json!(tasks);
        }
        run_until(rig, value);
    }

    rig.program = release_program();
    assert!(rig.start().wait_for_failure().contains("Nothing was reset"));
}

#[test]
fn a_kafka_store_of_the_release_is_migrated() {
    assert_migrates(&mut release_rig(own_broker(), 3), |rig, _| {
        rig.read(Isolation::Committed).into_iter().map(|message| message.value).collect()
    });
}

#[test]
fn a_postgres_store_of_the_release_is_migrated() {
    let (postgres, mut rig) = (Postgres::started(), Rig::new(PROGRAM, Kafka::shared(), 3));
    rig.program = release_program();
    postgres.query("CREATE TABLE t (v text)");
    rig.pipeline["sink"] =
        json!({ "type": "postgres", "url": postgres.url, "table": "t", "value_column": "v" });
    assert_migrates(&mut rig, |_, _| postgres.query("SELECT v FROM t"));
}

#[test]
fn a_folder_store_of_the_release_is_migrated() {
    let mut rig = Rig::new(PROGRAM, Kafka::shared(), 3);
    rig.program = release_program();
    rig.pipeline["sink"] = json!({ "type": "stdout", "format": "raw" });
    rig.pipeline["checkpoints"] = json!({ "path": rig.folder().join("checkpoints") });
    assert_migrates(&mut rig, |_, worker| worker.stdout().lines().map(Into::into).collect());
}

#[test]
fn a_log_of_the_release_that_is_a_week_old_is_migrated() {
    const TASKS: u64 = 16;
    let (kafka, proxy) = Kafka::behind_proxy_with(&[NO_COMPACTION]);
    let mut rig = release_rig(kafka, TASKS as usize);
    rig.sink(json!({ "brokers": proxy.address }));
    rig.pipeline["tasks"] = json!(TASKS);
    rig.put(100);
    let worker = rig.start();
    rig.finish(worker);
    let topic = rig.checkpoint_topic();
    rig.kafka.configure_topic(&topic, &[("cleanup.policy", "compact")]);
    rig.kafka.repeat_last_marker(&topic, commits_in(Duration::from_hours(7 * 24), TASKS));

    rig.program = PROGRAM.into();
    rig.put(100);
    let worker = rig.start_with(&[("RUST_LOG", "info,shardgate_log=debug")]);
    proxy.wait_while_replies_flow(|| worker.log().contains("stored a snapshot"));
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    rig.finish(worker);

    rig.pipeline["tasks"] = json!(8);
    rig.put(100);
    let (before, worker) = (proxy.reply_bytes(), rig.start());
    rig.finish(worker);
    // The log has over 7,000 MB.
    assert!(proxy.reply_bytes() - before < 10 << 20);
}
