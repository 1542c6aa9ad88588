//! The binary of the last release.

use std::path::PathBuf;
use std::process::{Command, Stdio};

/// Returns the binary's path, and builds the binary if necessary. That release can create topics
/// only on brokers that allow every topic setting.
pub fn release_program() -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/build-release");
    let output = Command::new(script).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{script} has failed");
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}
