//! Several workers in one group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use shardgate_kinesis_fake::ACCOUNT;
use shardgate_test_rig::{Gate, Isolation, Rig, Worker, wait_until};

use crate::rig;

/// Waits until the tasks run on exactly `workers`, as evenly as can be. Returns each task's worker.
#[track_caller]
pub fn wait_for_spread(name: &str, tasks: usize, workers: &[&Worker]) -> Vec<String> {
    let mut owners = Vec::new();
    wait_until("the tasks are spread evenly", || {
        owners = workers[0].wait_for_state(name, "RUNNING", tasks);
        let counts: Vec<_> = workers
            .iter()
            .map(|worker| owners.iter().filter(|id| **id == worker.id()).count())
            .collect();
        counts.iter().sum::<usize>() == tasks
            && counts.iter().all(|count| count.abs_diff(tasks / workers.len()) <= 1 && *count > 0)
    });
    owners
}

/// Puts records while `test` runs.
pub fn under_load<T>(rig: &Mutex<Rig>, test: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                rig.lock().unwrap().put(50);
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

#[test]
fn three_workers_lose_nothing_through_a_kill_a_freeze_a_join_reshards_and_changes_of_tasks() {
    let mut rig = rig(6).clustered();
    let (mut config, name) = (rig.without_files(), rig.name.clone());
    config["sink.partitions"] = json!(4);
    let [first, second, third] = [(); 3].map(|()| rig.start());
    let mut set_tasks = |worker: &Worker, tasks: usize| {
        config["tasks.max"] = json!(tasks);
        wait_until("the config is stored", || {
            worker.call("PUT", &format!("/connectors/{name}/config"), &config).0 < 300
        });
    };
    let rig = Mutex::new(rig);
    let reshard = |change: fn(&mut shardgate_kinesis_fake::Stream)| {
        rig.lock().unwrap().kinesis.stream(change)
    };

    let fourth = under_load(&rig, || {
        set_tasks(&first, 6);
        wait_for_spread(&name, 6, &[&first, &second, &third]);
        reshard(|stream| _ = stream.split(0));
        third.kill();
        wait_for_spread(&name, 6, &[&first, &second]);

        second.process.freeze();
        reshard(|stream| _ = stream.merge(2, 3));
        wait_for_spread(&name, 6, &[&first]);
        second.process.thaw();
        let fourth = rig.lock().unwrap().start();
        wait_for_spread(&name, 6, &[&first, &second, &fourth]);

        set_tasks(&second, 9);
        reshard(|stream| _ = stream.merge(4, 5));
        wait_for_spread(&name, 9, &[&fourth, &first, &second]);
        set_tasks(&fourth, 2);
        reshard(|stream| _ = stream.split(1));
        first.wait_for_state(&name, "RUNNING", 2);
        fourth
    });
    let rig = rig.into_inner().unwrap();
    rig.wait_for_all();
    for worker in [first, second] {
        assert!(
            !worker.log().contains("\"ERROR\"") && worker.metric("records_committed_total") > 0.0
        );
        worker.stop();
    }
    rig.finish(fourth);
}

#[test]
fn a_join_and_a_leave_move_only_the_tasks_that_must_move() {
    let mut rig = rig(6).clustered();
    rig.worker_file["session_timeout"] = json!("60s");
    rig.pipeline["tasks"] = json!(6);
    let [first, second] = [(); 2].map(|()| rig.start());
    let before = wait_for_spread(&rig.name, 6, &[&first, &second]);
    let starts = || {
        [&first, &second]
            .map(|worker| worker.log().matches("task is running").count())
            .iter()
            .sum::<usize>()
    };
    // Workers that start together may fence each other while they write the first generation.
    let restarts = || [&first, &second].map(|worker| worker.metric("task_restarts_total"));
    let (started, restarted) = (starts(), restarts());

    let third = rig.start();
    let during = wait_for_spread(&rig.name, 6, &[&first, &second, &third]);
    assert_eq!(before.iter().zip(&during).filter(|(old, new)| old != new).count(), 2);
    rig.put(300);
    third.stop();
    wait_for_spread(&rig.name, 6, &[&first, &second]);
    assert_eq!(starts(), started + 2);
    // A task that went on after it was revoked would have been fenced.
    assert_eq!(restarts(), restarted);
    second.stop();
    rig.finish(first);
}

#[test]
fn a_child_waits_for_a_parent_that_another_worker_reads() {
    let mut rig = rig(1).clustered();
    rig.pipeline["tasks"] = json!(8);
    let workers = [(); 2].map(|()| rig.start_gated());
    wait_for_spread(&rig.name, 8, &[&workers[0], &workers[1]]);
    rig.put(100);
    rig.close_gate(Gate::HoldEnds);
    // Its eight descendants lie in all eight tasks.
    rig.kinesis.stream(|stream| (0..7).for_each(|shard| _ = stream.split(shard)));
    rig.put(200);
    wait_until("the parent's end is held", || {
        workers.iter().any(|worker| worker.log().contains("is held"))
    });
    wait_until("both workers know of descendants", || {
        (7..15).filter(|shard| !rig.checkpoints(*shard).is_empty()).count() >= 7
    });
    assert_eq!(
        workers.iter().map(|worker| worker.metric("records_read_total")).sum::<f64>(),
        100.0
    );

    rig.open_gate(Gate::HoldEnds);
    rig.wait_for_all();
    let [first, second] = workers;
    first.stop();
    rig.finish(second);
}

#[test]
fn a_task_that_is_revoked_right_after_its_first_send_does_not_fail_and_its_next_owner_goes_on() {
    let mut rig = rig(2).clustered();
    rig.pipeline["tasks"] = json!(2);
    rig.put(200);
    rig.close_gate(Gate::HoldRecords);
    let first = rig.start_gated();
    (0..2).for_each(|task| drop(first.wait_for_log(&format!("task-{task} is held"))));
    let second = rig.start();
    second.wait_for_metric("records_committed_total", 1);
    rig.open_gate(Gate::HoldRecords);
    wait_for_spread(&rig.name, 2, &[&first, &second]);
    assert!(!first.log().contains("\"ERROR\""));
    first.stop();
    rig.finish(second);
}

#[test]
fn three_pipelines_that_are_created_while_a_worker_joins_all_run() {
    let mut rig = rig(2).clustered();
    let mut config = rig.without_files();
    config["tasks.max"] = json!(2);
    let first = rig.start();
    first.wait_until_ready();
    let second = rig.start();
    rig.put(20);
    for name in ["a", "b", "c"] {
        config["topic"] = json!(format!("{}-{name}", rig.name));
        assert_eq!(
            first.call("POST", "/connectors", &json!({ "name": name, "config": config })).0,
            201
        );
    }
    wait_until("both workers have three tasks", || {
        let mut counts = BTreeMap::<_, usize>::new();
        for owner in
            ["a", "b", "c"].iter().flat_map(|name| second.wait_for_state(name, "RUNNING", 2))
        {
            *counts.entry(owner).or_default() += 1;
        }
        counts.into_values().eq([3, 3])
    });
    for name in ["a", "b", "c"] {
        rig.ledger.assert_matches(
            rig.kafka.tail(&format!("{}-{name}", rig.name), Isolation::Committed).wait_for(20),
        );
    }
}

#[test]
fn a_pipeline_that_has_failed_or_whose_sink_takes_nothing_does_not_disturb_another() {
    let mut rig = rig(20).clustered();
    rig.worker_file["memory_limit"] = json!("32MiB");
    let mut config = rig.without_files();
    let other = rig.kinesis.add_stream(ACCOUNT, "other", 1);
    let worker = rig.start_gated();
    worker.wait_until_ready();
    let put = |name: &str, config: &Value| {
        assert_eq!(worker.call("PUT", &format!("/connectors/{name}/config"), config).0, 201)
    };
    let mut stuck = config.clone();
    stuck["topic"] = json!(format!("{}-stuck", rig.name));
    config["source.stream"] = json!("other");
    put("healthy", &config);
    worker.wait_for_state("healthy", "RUNNING", 1);

    rig.close_gate(Gate::HoldStuckTopic);
    let page: std::sync::Arc<[u8]> = vec![b'x'; 256 << 10].into();
    rig.kinesis.stream(|stream| {
        (0..400).for_each(|index| drop(stream.put_in(index % 20, "key", page.clone())))
    });
    put("stuck", &stuck);
    (stuck["transforms"], stuck["transforms.a.type"]) = (json!("a"), json!("panic"));
    put("failed", &stuck);
    wait_until("one has failed", || worker.status("failed")["tasks"][0]["state"] == "FAILED");
    let (mut buffered, mut unchanged) = (0.0, 0);
    wait_until("the other has filled its buffer", || {
        let before = std::mem::replace(&mut buffered, worker.metric("buffered_bytes"));
        unchanged = if before == buffered && buffered > 1e6 { unchanged + 1 } else { 0 };
        unchanged == 50
    });

    rig.put_in(other, 0, 100);
    rig.wait_for_all();
    assert_eq!(worker.metric_where("task_restarts_total", "healthy"), 0.0);
}

#[test]
fn a_name_that_is_used_again_after_a_deletion_and_compaction_runs_only_its_new_definition() {
    let mut rig = crate::rig_with_eager_compaction(4).clustered();
    let (mut config, path) = (rig.without_files(), format!("/connectors/{}", rig.name));
    let catalog = format!("{}.pipelines", rig.cluster);
    let old_topic = format!("{}-old", rig.name);
    (config["tasks.max"], config["topic"]) = (json!(4), json!(old_topic));
    rig.put(200);
    rig.close_gate(Gate::HoldRecords);
    let zombie = rig.start_gated();
    zombie.wait_until_ready();
    zombie.call("PUT", &format!("{path}/config"), &config);
    zombie.wait_for_log("task-3 is held");
    zombie.process.freeze();
    rig.open_gate(Gate::HoldRecords);

    let worker = rig.start_gated();
    rig.close_gate(Gate::HoldRecords);
    wait_until("it is deleted", || worker.call("DELETE", &path, &Value::Null).0 == 204);
    wait_until("compaction has removed the definition", || {
        worker.call("GET", &path, &Value::Null);
        let keys: BTreeSet<_> =
            rig.kafka.read(&catalog, Isolation::Committed).into_iter().map(|m| m.key).collect();
        // The history outlasts a deletion.
        keys.iter().all(|key| !key.contains(&rig.name) || key.starts_with(r#"["run","#))
    });
    worker.kill();
    rig.open_gate(Gate::HoldRecords);
    let worker = rig.start();
    worker.wait_until_ready();
    (config["tasks.max"], config["topic"]) = (json!(1), json!(rig.name));
    assert_eq!(worker.call("PUT", &format!("{path}/config"), &config).0, 201);
    rig.wait_for_all();

    zombie.process.thaw();
    wait_until("the zombie knows the new definition", || {
        zombie.call("GET", &format!("{path}/config"), &Value::Null).1["tasks.max"] == "1"
    });
    rig.put(100);
    zombie.stop();
    rig.finish(worker);
    assert_eq!(rig.kafka.read(&old_topic, Isolation::Committed).len(), 0);
}

#[test]
fn deleted_topics_do_not_hold_up_a_stop_and_that_of_the_tasks_comes_back() {
    let mut rig = rig(1).clustered();
    let worker = rig.start();
    worker.wait_until_ready();
    let own = ["pipelines", "status", &format!("{}.tasks", rig.name)]
        .map(|name| format!("{}.{name}", rig.cluster));
    rig.kafka.delete_topics(&[&own[2]]);
    wait_until("the topic was created again", || {
        worker.log().matches(&format!(r#""created a topic","topic":"{}""#, own[2])).count() == 2
    });
    rig.put(10);
    rig.wait_for_all();

    rig.kafka.delete_topics(&[&own[0], &own[1], &own[2], &rig.checkpoint_topic()]);
    worker.stop();
}
