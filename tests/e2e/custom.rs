//! What `examples/custom-connector` gets without a line of its own.

use std::path::Path;

use serde_json::{Value, json};
use shardgate_test_rig::{Kafka, Rig};

use crate::PROGRAM;

#[test]
fn the_example_has_a_cluster_metrics_and_the_api() {
    let program = Path::new(PROGRAM).with_file_name("my-worker");
    let mut rig = Rig::new(program.to_str().unwrap(), Kafka::shared(), 1).clustered();
    rig.without_files();
    rig.worker_file["api"] = json!({ "allowed_folders": [rig.folder()] });
    let (first, second, file) = (rig.start(), rig.start(), rig.folder().join("out.csv"));
    let mut config = json!({
        "connector.class": "dice", "tasks.max": "2", "source.throws": "300", "source.every": "1ms",
        "transforms": "t", "transforms.t.type": "tally", "transforms.t.keep_every": "0",
        "sink.type": "csv", "sink.path": file,
    });
    first.wait_until_ready();
    let (code, reply) = first.call("PUT", "/connectors/throws/config", &config);
    assert!(
        code == 400 && reply["message"].as_str().unwrap().contains("must be at least 1"),
        "{reply}"
    );
    config["transforms.t.keep_every"] = json!("1");
    assert_eq!(first.call("PUT", "/connectors/throws/config", &config).0, 201);

    shardgate_test_rig::wait_until("each worker has a task", || {
        let workers = second.wait_for_state("throws", "RUNNING", 2);
        workers[0] != workers[1]
    });
    first.stop();
    let offset = || {
        second.call("GET", "/connectors/throws/offsets", &Value::Null).1["offsets"][0]["offset"]
            .clone()
    };
    shardgate_test_rig::wait_until("the split has ended", || offset()["end"] == true);
    second.wait_for_state("throws", "RUNNING", 2);
    assert_eq!(second.metric_where("task_state", "\"running\""), 2.0);
    assert_eq!(std::fs::read_to_string(file).unwrap().lines().count(), 300);
}

#[test]
fn each_of_the_example_s_connectors_has_under_sixty_lines() {
    for name in ["dice", "tally", "csv"] {
        let file =
            format!("{}/examples/custom-connector/src/{name}.rs", env!("CARGO_MANIFEST_DIR"));
        assert!(std::fs::read_to_string(file).unwrap().lines().count() < 60, "{name}");
    }
}
