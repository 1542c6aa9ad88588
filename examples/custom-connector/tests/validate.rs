//! Checks that the worker accepts the config keys of its custom connectors.

use std::process::Command;

#[test]
fn the_pipeline_is_valid() {
    let worker = env!("CARGO_BIN_EXE_my-worker");
    let output = Command::new(worker).args(["validate", "pipeline.yaml"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
