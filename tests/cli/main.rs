//! The commands that need no server.

mod describing;
mod files;
mod manual;

use std::fs;
use std::process::Command;

use tempfile::TempDir;

const GOOD: &str = "\
name: orders
source:
  type: kinesis
  stream: orders
sink:
  type: kafka
  brokers: 127.0.0.1:1
  topic: orders
";

/// Runs `shardgate` in a folder that holds `files`. Returns its exit code, stdout and stderr.
fn shardgate(arguments: &[&str], files: &[(&str, &[u8])]) -> (i32, String, String) {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        fs::write(folder.path().join(name), content).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardgate"));
    command.args(arguments).current_dir(&folder).env("SECRET", "hunter2").env("FOUR", "4");
    let output = command.envs(shardgate_kinesis_fake::AWS_ENV).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn validate(file: impl AsRef<[u8]>) -> (i32, String, String) {
    shardgate(&["validate", "p.yaml"], &[("p.yaml", file.as_ref())])
}

#[test]
fn the_demo_ends_by_itself_and_says_that_its_broker_is_a_mock() {
    let (code, stdout, stderr) = shardgate(&["demo"], &[]);
    assert_eq!((code, stderr.as_str()), (0, ""), "{stdout}");
    for part in ["a mock broker", "└─ shardId-000000000004", "SHARD_END", "OK: all 15000 orders"]
    {
        assert!(stdout.contains(part), "{stdout}");
    }
}
