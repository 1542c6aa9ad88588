//! Java libraries that only some tests need.

use std::process::Command;

/// Fetches Maven artifacts with their dependencies, once. Spaces separate them. Returns the class path.
pub fn fetch_jars(artifacts: &str) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/fetch-jars");
    let fetch = Command::new(script).args(artifacts.split(' ')).output().unwrap();
    assert!(fetch.status.success(), "{}", String::from_utf8_lossy(&fetch.stderr));
    format!("{}/*", String::from_utf8(fetch.stdout).unwrap().trim())
}
