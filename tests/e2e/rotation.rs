//! The file source beside the real `logrotate`, and a writer that buffers.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::json;
use shardgate_test_rig::{Isolation, wait_until};

use crate::local::{wait_for_text, without_servers};
use crate::rig;

/// Writes through eight rotations. The worker is down for three of them, and is killed in between.
fn rotate_with(directives: &str, names_folder: bool) {
    let mut rig = rig(1);
    let (folder, config) = (rig.folder().join("logs"), rig.folder().join("logrotate.conf"));
    let log = folder.join("app.log");
    fs::create_dir(&folder).unwrap();
    fs::write(
        &config,
        format!("{} {{\nrotate 20\n{}\n}}\n", log.display(), directives.replace(", ", "\n")),
    )
    .unwrap();
    rig.pipeline["source"] =
        json!({ "type": "file", "path": if names_folder { &folder } else { &log } });
    rig.sink(json!({ "partitions": 1 }));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "key": "\"key\"" }]);
    let open = || {
        BufWriter::with_capacity(100, File::options().create(true).append(true).open(&log).unwrap())
    };
    let (mut writer, mut worker) = (open(), None);
    for round in 0..8 {
        if [0, 2, 6].contains(&round) {
            worker = Some(rig.start());
        }
        for _ in 0..100 {
            // The buffer is flushed in the middle of lines.
            format!("{}\n", rig.ledger.next("key"))
                .bytes()
                .for_each(|byte| writer.write_all(&[byte]).unwrap());
        }
        if round == 0 {
            rig.tail(Isolation::Committed).wait_for(1);
        }
        std::thread::sleep(Duration::from_millis(fastrand::u64(10..300)));
        let mut logrotate = Command::new("/usr/sbin/logrotate");
        logrotate.arg("--force").arg("--state").arg(rig.folder().join("state")).arg(&config);
        if directives.ends_with(", compress") && directives.starts_with("create") {
            // Without `delaycompress`, logrotate itself loses what is written later.
            writer.flush().unwrap();
        }
        assert!(logrotate.status().unwrap().success());
        if !directives.contains("copytruncate") {
            writer.flush().unwrap();
            writer = open();
        }
        if [1, 2].contains(&round) {
            worker.take().unwrap().kill();
        }
    }
    writer.flush().unwrap();
    rig.finish(worker.unwrap());
}

#[test]
fn by_renaming_with_delayed_compression() {
    rotate_with("create, compress, delaycompress", true);
}

#[test]
fn by_renaming_and_compressing_at_once() {
    rotate_with("create, compress", false);
}

#[test]
fn by_copying_and_truncating() {
    rotate_with("copytruncate", false);
}

#[test]
fn by_copying_truncating_and_compressing() {
    rotate_with("copytruncate, compress", true);
}

#[test]
fn a_line_that_its_writer_pauses_in_stays_whole_and_a_last_line_needs_no_line_break() {
    let mut rig = rig(1);
    let (input, lake) = without_servers(&mut rig, "");
    let mut cat = Command::new("cat");
    cat.stdin(Stdio::piped()).stdout(File::create(input).unwrap());
    let mut writer = cat.spawn().unwrap();
    drop(cat);
    let (mut pipe, _worker) = (writer.stdin.take().unwrap(), rig.start());
    pipe.write_all(b"1\n2").unwrap();
    wait_for_text(&lake, "1\n");
    std::thread::sleep(Duration::from_secs(4));
    pipe.write_all(b"3\n4").unwrap();
    wait_for_text(&lake, "1\n23\n");
    // The reader must see the writer at this length, or it waits a minute for another part.
    std::thread::sleep(Duration::from_secs(2));
    drop(pipe);
    wait_until("the writer has ended", || writer.try_wait().unwrap().is_some());
    wait_for_text(&lake, "1\n23\n4\n");
}

#[test]
fn a_rotation_before_the_first_commit_loses_no_line_and_older_rotations_are_left_out() {
    let mut rig = rig(1);
    let (input, lake) = without_servers(&mut rig, "1\n");
    let rotated = |number| format!("{}.{number}", input.display());
    fs::write(rotated(1), "history\n").unwrap();
    rig.sink(json!({ "roll": { "age": "1h" } }));
    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 1);
    drop(worker);
    fs::rename(rotated(1), rotated(2)).unwrap();
    fs::rename(&input, rotated(1)).unwrap();
    fs::write(&input, "2\n").unwrap();
    rig.sink(json!({ "roll": { "age": "200ms" } }));
    let _worker = rig.start();
    wait_for_text(&lake, "1\n2\n");
}

#[test]
fn a_file_sink_in_the_folder_that_is_read_is_refused() {
    let mut rig = rig(1);
    let (input, _) = without_servers(&mut rig, "1\n");
    let folder = input.with_file_name("in");
    fs::create_dir(&folder).and_then(|()| fs::rename(input, folder.join("a"))).unwrap();
    rig.source(json!({ "path": folder }));
    rig.pipeline["sink"] = json!({ "type": "file", "path": folder.join("out") });
    assert!(rig.start().wait_for_failure().contains("loop forever"));
}
