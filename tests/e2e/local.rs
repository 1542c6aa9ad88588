//! Pipelines that need no server: local files, and checkpoints in a folder.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardgate_test_rig::{Rig, wait_until};

use crate::rig;

/// The files that a query engine would read, in the order of their names.
pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().as_encoded_bytes()[0] != b'_')
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
        .into_iter()
        .flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] })
        .collect()
}

pub fn text_below(folder: &Path) -> String {
    files_below(folder)
        .iter()
        .map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned())
        .collect()
}

#[track_caller]
pub fn wait_for_text(folder: &Path, text: &str) {
    wait_until("the text has arrived", || text_below(folder).len() >= text.len());
    assert_eq!(text_below(folder), text);
}

/// Returns the file that is read, and the folder that is written to exactly once.
pub fn without_servers(rig: &mut Rig, lines: &str) -> (PathBuf, PathBuf) {
    let (input, lake) = (rig.read_from_file(lines), rig.folder().join("lake"));
    rig.pipeline["sink"] = json!({ "type": "s3", "url": format!("file://{}", lake.display()), "roll": { "age": "100ms" } });
    rig.pipeline["checkpoints"] = json!({ "path": rig.folder().join("checkpoints") });
    (input, lake)
}

pub fn append(file: &Path, text: &str) {
    File::options().append(true).open(file).unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
fn records_state_and_letters_survive_kills_with_checkpoints_in_a_folder() {
    let mut rig = rig(1);
    let ((input, lake), letters) = (without_servers(&mut rig, ""), rig.folder().join("letters"));
    rig.pipeline["errors"] = json!({ "dead_letter_path": letters });
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": ".", "ttl": "1h" }]);
    for round in 0..10 {
        let worker = rig.start();
        for step in 0..10 {
            append(&input, &format!("{}\n0\nbad {round} {step}\n", round * 10 + step));
            std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(..50)));
        }
        worker.kill();
    }
    append(&input, "100\n");
    let worker = rig.start();
    wait_for_text(&lake, &(0..=100).map(|number| format!("{number}\n")).collect::<String>());
    worker.stop();
    let value =
        |line| serde_json::from_str::<Value>(line).unwrap()["value"].as_str().unwrap().to_owned();
    let expected: Vec<_> =
        (0..100).map(|number| format!("bad {} {}", number / 10, number % 10)).collect();
    assert_eq!(text_below(&letters).lines().map(value).collect::<Vec<_>>(), expected);
}

#[test]
fn without_dead_letters_a_record_that_the_sink_rejects_stops_the_task_just_before_it() {
    let mut rig = rig(1);
    let (_, lake) = without_servers(&mut rig, "1\n2\nbad\n3\n");
    let worker = rig.start();
    let error = worker.wait_for_failure();
    assert!(error.contains("not JSON") && error.contains("errors.dead_letter_path"), "{error}");
    assert_eq!(text_below(&lake), "1\n2\n");
}

#[test]
fn a_file_that_was_replaced_follows_on_data_loss() {
    let mut rig = rig(1);
    let (input, lake) = without_servers(&mut rig, "1\n2\n");
    let worker = rig.start();
    wait_for_text(&lake, "1\n2\n");
    worker.stop();
    fs::write(input, "3\n4\n5\n").unwrap();
    assert!(rig.start().wait_for_failure().contains("cut short or replaced"));
    rig.source(json!({ "on_data_loss": "continue" }));
    let _worker = rig.start();
    wait_for_text(&lake, "1\n2\n3\n4\n5\n");
}

#[test]
fn a_folder_s_files_that_are_gone_are_let_go_and_one_that_comes_back_is_resumed() {
    let mut rig = rig(1);
    let ((_, lake), folder) = (without_servers(&mut rig, ""), rig.folder().join("in"));
    fs::create_dir(&folder).unwrap();
    (0..1100).for_each(|name| fs::write(folder.join(name.to_string()), "1\n").unwrap());
    rig.source(json!({ "path": folder }));
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1100);
    (1..1100).for_each(|name| fs::remove_file(folder.join(name.to_string())).unwrap());
    wait_until("one file is followed", || {
        worker.get("/metrics").1.matches("split_lag_seconds{").count() == 1
    });
    fs::write(folder.join("7"), "1\n2\n").unwrap();
    wait_for_text(&lake.join("in"), &format!("{}2\n", "1\n".repeat(1100)));
}

#[test]
fn lag_rises_while_new_files_cannot_be_listed() {
    let mut rig = rig(1);
    let (input, _) = without_servers(&mut rig, "");
    let folder = input.with_file_name("in");
    fs::create_dir(&folder).and_then(|()| fs::write(folder.join("good"), "1\n")).unwrap();
    rig.source(json!({ "path": folder }));
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    let not_utf8 = folder.join(OsStr::from_bytes(b"\xff"));
    fs::write(&not_utf8, "2\n").unwrap();
    worker.wait_for_metric("source_errors_total", 1);
    wait_until("only the pipeline lags", || {
        worker.metric("lag_seconds") > 0.0 && worker.metric("split_lag_seconds") == 0.0
    });
    fs::rename(not_utf8, folder.join("mended")).unwrap();
    worker.wait_for_metric("records_committed_total", 2);
    wait_until("there is no lag", || worker.metric("lag_seconds") == 0.0);
}

#[test]
fn letters_that_cannot_be_written_follow_a_mended_path() {
    let mut rig = rig(1);
    let ((input, _), [old, new]) =
        (without_servers(&mut rig, ""), ["old", "new"].map(|name| rig.folder().join(name)));
    rig.pipeline["errors"] = json!({ "dead_letter_path": old });
    let worker = rig.start();
    worker.wait_until_ready();
    fs::remove_dir(&old).and_then(|()| fs::write(&old, "")).unwrap();
    append(&input, "bad\n");
    worker.wait_for_log("cannot write dead letters");
    worker.kill();
    rig.pipeline["errors"] = json!({ "dead_letter_path": new });
    rig.start().wait_until_ready();
    assert_eq!(text_below(&new).lines().count(), 1);
}

#[test]
fn a_full_disk_under_the_file_sink_is_named_and_loses_nothing() {
    let mut rig = rig(1);
    let (_, folder) = without_servers(&mut rig, "1\n2\n");
    fs::create_dir(&folder)
        .and_then(|()| std::os::unix::fs::symlink("/dev/full", folder.join("out")))
        .unwrap();
    rig.pipeline["sink"] = json!({ "type": "file", "path": folder.join("out") });
    let worker = rig.start();
    worker.wait_for_log("No space left on device");
    fs::remove_file(folder.join("out")).unwrap();
    wait_for_text(&folder, "1\n2\n");
}

#[test]
fn a_folder_store_of_format_1_is_resumed_and_its_object_published() {
    let mut rig = rig(1);
    let (_, lake) = without_servers(&mut rig, "1\n2\n3\n");
    rig.sink(json!({ "url": "file://./lake" }));
    for (name, content) in [
        (
            format!("checkpoints/{}.{}.sqlite", rig.cluster, rig.name),
            &include_bytes!("../fixtures/folder-1.sqlite")[..],
        ),
        ("lake/_shardgate/shardgate.fixture/0/1/0.jsonl".into(), b"\"hidden\"\n"),
    ] {
        let file = rig.folder().join(name);
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, content)).unwrap();
    }
    let _worker = rig.start();
    wait_for_text(&lake, "\"hidden\"\n3\n");
}
