//! Pipeline files that change while workers run, and workers whose files differ.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::{Value, json};
use shardgate_test_rig::{Rig, Worker, wait_until};

use crate::rig;

/// Gives the workers a folder, and returns the pipeline's file in it, which is not there yet.
fn in_a_folder(rig: &mut Rig) -> PathBuf {
    let folder = rig.folder().join("pipelines");
    fs::create_dir(&folder).unwrap();
    rig.paths = Some(vec![folder.clone()]);
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    folder.join("p.yaml")
}

fn stored_tasks(worker: &Worker, name: &str) -> Value {
    worker.call("GET", &format!("/connectors/{name}/config"), &Value::Null).1["tasks.max"].take()
}

#[test]
fn a_config_map_s_swap_is_picked_up_and_a_broken_edit_is_reported_and_changes_nothing() {
    let mut rig = rig(2).clustered();
    let file = in_a_folder(&mut rig);
    let (folder, mut version) = (file.parent().unwrap().to_owned(), 0);
    let mut swap = |text: String| {
        version += 1;
        let data = format!("..{version}");
        fs::create_dir(folder.join(&data)).unwrap();
        fs::write(folder.join(&data).join("p.yaml"), text).unwrap();
        symlink(data, folder.join("..new")).unwrap();
        fs::rename(folder.join("..new"), folder.join("..data")).unwrap();
    };
    swap(rig.pipeline.to_string());
    symlink("..data/p.yaml", &file).unwrap();
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "RUNNING", 1);
    rig.put(100);

    rig.pipeline["tasks"] = json!(2);
    swap(rig.pipeline.to_string());
    worker.wait_for_state(&rig.name, "RUNNING", 2);
    swap(rig.pipeline.to_string().replace("tasks", "taks"));
    assert!(
        worker
            .wait_for_error("its last good version stays")
            .contains("p.yaml:1: taks: unknown key")
    );
    wait_until("the status has the mistake", || {
        worker.status(&rig.name)["file_error"].to_string().contains("taks")
    });
    assert!(worker.get("/metrics").1.contains("shardgate_file_errors 1"));
    rig.put(100);
    rig.wait_for_all();

    swap(rig.pipeline.to_string());
    wait_until("the mistake is gone", || worker.status(&rig.name)["file_error"].is_null());
    rig.finish(worker);
    assert_eq!(rig.generations(), ["1 changing", "1 ready", "2 changing", "2 ready"]);
}

#[test]
fn the_api_pauses_a_file_s_pipeline_for_good_but_cannot_change_it_and_its_removal_stops_it() {
    let mut rig = rig(1).clustered();
    let (file, path) = (in_a_folder(&mut rig), format!("/connectors/{}", rig.name));
    let worker = rig.start();
    fs::write(&file, rig.pipeline.to_string()).unwrap();
    worker.wait_for_state(&rig.name, "RUNNING", 1);
    assert_eq!(worker.status(&rig.name)["managed_by"], "file");
    let config = worker.call("GET", &format!("{path}/config"), &Value::Null).1;
    for (method, path) in [
        ("PUT", format!("{path}/config")),
        ("PATCH", format!("{path}/config")),
        ("DELETE", path.clone()),
    ] {
        let (code, body) = worker.call(method, &path, &config);
        assert!(code == 409 && body["message"].to_string().contains("managed by a file"), "{body}");
    }
    worker.call("PUT", &format!("{path}/pause"), &Value::Null);
    worker.stop();
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "PAUSED", 1);
    worker.call("PUT", &format!("{path}/resume"), &Value::Null);
    worker.wait_for_state(&rig.name, "RUNNING", 1);

    fs::remove_file(&file).unwrap();
    worker.wait_for_state(&rig.name, "STOPPED", 0);
    assert_eq!(worker.metric_where("pipeline_state", "removed"), 1.0);
    rig.put(10);
    assert_eq!(worker.call("PUT", &format!("{path}/config"), &config).0, 200);
    assert_eq!(worker.status(&rig.name)["managed_by"], "api");
    rig.finish(worker);
}

#[test]
fn with_on_removed_delete_a_pipeline_goes_with_its_file_and_comes_back_where_it_was() {
    let mut rig = rig(1).clustered();
    rig.worker_file["on_removed"] = json!("delete");
    let file = in_a_folder(&mut rig);
    fs::write(&file, rig.pipeline.to_string()).unwrap();
    let worker = rig.start();
    rig.put(10);
    rig.wait_for_all();
    fs::remove_file(&file).unwrap();
    wait_until("it is deleted", || worker.status(&rig.name)["error_code"] == 404);
    rig.put(10);
    fs::write(&file, rig.pipeline.to_string()).unwrap();
    rig.finish(worker);
}

#[test]
fn a_rolling_restart_settles_on_the_new_files_even_if_an_old_worker_started_last() {
    let mut rig = rig(4).clustered();
    let start = |rig: &mut Rig, tasks: u32| {
        rig.pipeline["tasks"] = json!(tasks);
        let worker = rig.start();
        worker.wait_for_state(&rig.name, "RUNNING", tasks as usize);
        rig.put(100);
        worker
    };
    let [old, other_old] = [(); 2].map(|()| start(&mut rig, 2));
    let new = start(&mut rig, 3);
    old.wait_for_state(&rig.name, "RUNNING", 3);
    old.stop();
    other_old.kill();
    let old_again = start(&mut rig, 2);
    old_again.stop();

    new.wait_for_state(&rig.name, "RUNNING", 3);
    rig.put(100);
    rig.finish(new);
}

#[test]
fn a_lower_revision_never_replaces_a_higher_one_and_its_worker_runs_the_higher() {
    let mut rig = rig(2).clustered();
    (rig.pipeline["revision"], rig.pipeline["tasks"]) = (json!(2), json!(2));
    let newer = rig.start();
    newer.wait_until_ready();
    (rig.pipeline["revision"], rig.pipeline["tasks"]) = (json!(1), json!(1));
    let older = rig.start();
    older.wait_for_log("a lower revision");
    newer.stop();
    rig.put(100);
    older.wait_for_state(&rig.name, "RUNNING", 2);
    assert_eq!(stored_tasks(&older, &rig.name), "2");
    rig.finish(older);
    assert_eq!(rig.generations(), ["1 changing", "1 ready"]);
}

#[test]
fn a_worker_that_lacks_a_variable_leaves_the_tasks_to_one_that_has_it() {
    let mut rig = rig(2).clustered();
    rig.pipeline["tasks"] = json!(2);
    rig.source(json!({ "stream": "${ONLY_HERE}" }));
    let able = rig.start_with(&[("ONLY_HERE", shardgate_kinesis_fake::STREAM)]);
    rig.without_files();
    let unable = rig.start();
    unable.wait_for_log("this worker cannot run the pipeline");
    assert_eq!(unable.wait_for_state(&rig.name, "RUNNING", 2), [able.id(), able.id()]);
    rig.put(10);
    rig.finish(able);
    unable.wait_for_state(&rig.name, "FAILED", 0);
    assert!(
        unable.status(&rig.name)["connector"]["trace"].to_string().contains("ONLY_HERE is not set")
    );
}
