//! The commands that need no server.

mod convert;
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

#[test]
fn letters_of_format_1_are_replayed_byte_for_byte() {
    let place = TempDir::new().unwrap();
    fs::write(
        place.path().join("20261229T212425.456Z-orders-d9a54bfd.jsonl"),
        include_bytes!("../fixtures/letters-1.jsonl"),
    )
    .unwrap();
    let (out, errors) =
        (place.path().join("out"), format!("errors: {{ dead_letter_path: {:?} }}", place.path()));
    let file = format!(
        "name: orders\nsource: {{ type: file, path: in.txt }}\nsink: {{ type: file, path: {out:?} }}\ncheckpoints: {{ path: . }}\n{errors}"
    );
    let (code, _, stderr) = shardgate(&["dlq", "replay", "p.yaml"], &[("p.yaml", file.as_bytes())]);
    assert_eq!((code, fs::read(out).unwrap()), (0, b"{\"n\":1}\n\xff\n".to_vec()), "{stderr}");
}
