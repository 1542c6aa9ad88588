//! Tests of the file source on a temporary folder, including rotation.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use flate2::write::GzEncoder;
use serde_json::{Value, json};
use shardgate_api::{Context, Record, Result, SplitId};
use tempfile::TempDir;

use super::FileSourceConfig;
use super::folder::Folder;
use super::log::{Log, Step};
use super::page::PAGE_BYTES;
use super::position::Position;

/// A source on a temporary folder, whose positions outlast a restart.
struct Bench {
    root: TempDir,
    keys: Value,
    folder: Arc<Folder>,
    logs: Vec<(SplitId, Log)>,
    stored: Vec<(SplitId, Value)>,
    records: Vec<Record>,
    rejections: Vec<String>,
}

fn folder_for(root: &TempDir, keys: &Value) -> Arc<Folder> {
    let mut context = Context::new("c", "p");
    context.folder = root.path().into();
    let config: FileSourceConfig = shardgate_api::config::parse(keys).unwrap();
    Arc::new(Folder::new(config.into_settings(&context).unwrap()))
}

impl Bench {
    fn new(keys: Value) -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join("in")).unwrap();
        let folder = folder_for(&root, &keys);
        let (logs, stored, records, rejections) = Default::default();
        Self { root, keys, folder, logs, stored, records, rejections }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("in").join(name)
    }

    fn open(&self, name: &str) -> File {
        File::options().create(true).append(true).open(self.path(name)).unwrap()
    }

    fn append(&self, name: &str, text: &str) {
        self.open(name).write_all(text.as_bytes()).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn replace(&self, name: &str, text: &str) {
        self.append(".new", text);
        self.rename(".new", name);
    }

    fn set_time(&self, name: &str, time: SystemTime) {
        self.open(name).set_modified(time).unwrap();
    }

    fn compress(&self, name: &str) {
        let packed = format!("{name}.gz");
        let mut packer = GzEncoder::new(self.open(&packed), flate2::Compression::fast());
        packer.write_all(&fs::read(self.path(name)).unwrap()).unwrap();
        packer.finish().unwrap();
        self.set_time(&packed, self.path(name).metadata().unwrap().modified().unwrap());
        fs::remove_file(self.path(name)).unwrap();
    }

    fn position(&self, split: &SplitId) -> Option<Position> {
        let (_, json) = self.stored.iter().rfind(|(id, _)| id == split)?;
        Some(serde_json::from_value(json.clone()).unwrap())
    }

    fn restart(&mut self) {
        (self.folder, self.logs) = (folder_for(&self.root, &self.keys), Vec::new());
        for (split, _) in &self.stored {
            self.folder.note_stored(split, &self.position(split).unwrap());
        }
    }

    /// Reads every split until it is idle.
    fn poll(&mut self) -> Result<()> {
        for split in self.folder.splits().unwrap_or_default().into_iter().map(|split| split.id) {
            if self.logs.iter().all(|(id, _)| *id != split) {
                let log = Log::new(
                    Arc::clone(&self.folder),
                    split.name.clone(),
                    self.position(&split),
                    false,
                );
                self.logs.push((split, log));
            }
        }
        for (split, log) in &mut self.logs {
            let mut step = Step::LookAgain;
            for count in 0.. {
                assert!(count < 10_000, "{split} never becomes idle");
                step = match step {
                    Step::LookAgain => log.look()?,
                    Step::Read | Step::NeedsLargerRead => log.read(PAGE_BYTES)?,
                    Step::Idle => break,
                    Step::Lines { batch, .. } => {
                        // The runtime stores either of these.
                        let after = batch
                            .records
                            .last()
                            .map(|last| self.folder.recent_positions.position_after(&last.origin));
                        let after = after
                            .flatten()
                            .filter(|_| batch.rejected.is_none() && fastrand::bool());
                        self.stored.push((split.clone(), json!(after.or(batch.position))));
                        self.records.extend(batch.records);
                        self.rejections.extend(batch.rejected.map(|rejected| rejected.reason));
                        Step::LookAgain
                    }
                };
            }
        }
        Ok(())
    }

    #[track_caller]
    fn lines(&mut self) -> Vec<String> {
        self.poll().unwrap();
        let text = |record: &Record| String::from_utf8_lossy(record.value.as_ref().unwrap()).into();
        self.records.iter().map(text).collect()
    }
}

#[test]
fn each_line_comes_once_whole_and_in_order_through_any_rotations_and_restarts() {
    for seed in 0..400 {
        fastrand::seed(seed);
        let path = ["in", "in/app.log"][fastrand::usize(..2)];
        let (mut bench, copies) = (Bench::new(json!({ "path": path })), fastrand::bool());
        let (mut writer, mut buffer, mut written) = (bench.open("app.log"), Vec::new(), Vec::new());
        let (mut rotations, mut clock) = (0, SystemTime::now() - Duration::from_secs(3600));
        writer.write_all(b"first\n").unwrap();
        written.push("first".to_owned());
        bench.poll().unwrap();
        for _ in 0..40 {
            match fastrand::u8(..10) {
                0..4 => {
                    for _ in 0..fastrand::usize(..6) {
                        let text: String =
                            (0..fastrand::usize(..200)).map(|_| fastrand::alphanumeric()).collect();
                        written.push(format!("{} {text}", written.len()));
                        buffer.extend(written.last().unwrap().bytes().chain(*b"\n"));
                    }
                    let flushed: Vec<_> =
                        buffer.drain(..fastrand::usize(..=buffer.len())).collect();
                    writer.write_all(&flushed).unwrap();
                }
                4 | 5 => {
                    for number in (1..=rotations).rev() {
                        for ending in ["", ".gz"] {
                            let [from, to] = [number, number + 1]
                                .map(|each| bench.path(&format!("app.log.{each}{ending}")));
                            let _ = fs::rename(from, to);
                        }
                    }
                    if copies {
                        fs::copy(bench.path("app.log"), bench.path("app.log.1")).unwrap();
                    } else {
                        bench.rename("app.log", "app.log.1");
                    }
                    if fastrand::bool() {
                        bench.poll().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                    }
                    if copies {
                        writer.set_len(0).unwrap();
                    } else {
                        writer.write_all(&std::mem::take(&mut buffer)).unwrap();
                        writer = bench.open("app.log");
                    }
                    (rotations, clock) = (rotations + 1, clock + Duration::from_secs(1));
                    bench.set_time("app.log.1", clock);
                    if fastrand::bool() {
                        bench.compress("app.log.1");
                    }
                }
                6 => bench.restart(),
                _ => bench.poll().unwrap_or_else(|error| panic!("seed {seed}: {error}")),
            }
        }
        writer.write_all(&buffer).unwrap();
        bench.poll().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let lines = bench.lines();
        let wrong = lines.iter().zip(&written).find(|(line, expected)| line != expected);
        assert_eq!((wrong, lines.len()), (None, written.len()), "seed {seed}");
        let total = |record: &Record| {
            str::from_utf8(&record.origin.offset)
                .unwrap()
                .split(':')
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        assert!(bench.records.is_sorted_by(|a, b| total(a) < total(b)), "seed {seed}");
    }
}

#[test]
fn a_last_line_without_a_line_break_waits_for_its_writer_to_close_the_file() {
    let mut bench = Bench::new(json!({ "path": "in", "last_line_after": "1ms" }));
    let mut writer = bench.open("a");
    writer.write_all(b"1\n2").unwrap();
    writer.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(bench.lines(), ["1"]);
    drop(writer);
    assert_eq!(bench.lines(), ["1", "2"]);
    bench.append("a", "3\n4\n");
    assert_eq!(bench.lines(), ["1", "2", "4"]);
    assert!(bench.rejections[0].contains("the rest of a last line"));
}

#[test]
fn a_file_that_grows_by_being_opened_again_keeps_its_last_line_longer() {
    let mut bench = Bench::new(json!({ "path": "in" }));
    bench.append("a", "1\n");
    assert_eq!(bench.lines(), ["1"]);
    bench.append("a", "2");
    bench.set_time("a", SystemTime::now() - Duration::from_secs(10));
    assert_eq!(bench.lines(), ["1"]);
    bench.append("a", "3\n");
    assert_eq!(bench.lines(), ["1", "23"]);
}

#[test]
fn a_renamed_file_is_not_read_again_and_a_new_one_under_its_old_name_is_read() {
    let mut bench = Bench::new(json!({ "path": "in" }));
    bench.append("a", "1\n");
    assert_eq!(bench.lines(), ["1"]);
    bench.rename("a", "b");
    bench.append("b", "2\n");
    bench.restart();
    assert_eq!(bench.lines(), ["1", "2"]);
    bench.append("a", "1\n");
    assert_eq!(bench.lines(), ["1", "2", "1"]);
    bench.restart();
    bench.append("b", "3\n");
    assert_eq!(bench.lines(), ["1", "2", "1", "3"]);
}

#[test]
fn a_file_that_is_replaced_by_an_edited_version_is_noticed_and_one_that_only_grew_is_resumed() {
    let [old, new] = ["a", "b"].map(|letter| {
        format!("head\n{}{}", format!("{letter}\n").repeat(900), "same\n".repeat(100))
    });
    for (restarts, is_in_place) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut bench = Bench::new(json!({ "path": "in/a" }));
        bench.append("a", &old);
        assert_eq!(bench.lines().len(), 1001);
        bench.replace("a", &format!("{old}same\n"));
        assert_eq!(bench.lines().len(), 1002);
        if restarts {
            bench.restart();
        }
        if is_in_place {
            fs::write(bench.path("a"), format!("{new}same\n")).unwrap();
            bench.set_time("a", SystemTime::UNIX_EPOCH);
            std::thread::sleep(Duration::from_millis(5));
        } else {
            bench.replace("a", &format!("{new}same\n"));
        }
        assert!(bench.poll().unwrap_err().to_string().contains("cut short or replaced"));
    }
}

#[test]
fn a_file_that_is_deleted_or_moved_away_is_read_to_its_end_first() {
    let mut bench = Bench::new(json!({ "path": "in/a" }));
    bench.append("a", "1\n");
    assert_eq!(bench.lines(), ["1"]);
    bench.append("a", "2\n3");
    bench.replace("a", "4\n");
    assert_eq!(bench.lines(), ["1", "2", "3", "4"]);
    bench.append("a", "5\n");
    bench.rename("a", "../elsewhere");
    bench.append("a", "4\n");
    assert_eq!(bench.lines(), ["1", "2", "3", "4", "5", "4"]);
}

#[test]
fn patterns_choose_the_files_and_gzip_is_unpacked() {
    let mut bench =
        Bench::new(json!({ "path": "in", "include": ["*.log", "*.gz"], "exclude": "x*" }));
    for name in ["a.log", "a.log.1", "b.txt", "c", "x.log"] {
        bench.append(name, &format!("{name}\n"));
    }
    bench.append("c", "no line break");
    bench.compress("c");
    assert_eq!(bench.lines(), ["a.log.1", "a.log", "c", "no line break"]);
    bench.restart();
    bench.compress("a.log");
    assert_eq!(bench.lines().len(), 4);
}

#[test]
fn an_unread_file_that_cannot_be_unpacked_is_not_taken_for_one_that_was_deleted() {
    let mut bench = Bench::new(json!({ "path": "in" }));
    bench.append("a.1", "1\n");
    bench.set_time("a.1", SystemTime::UNIX_EPOCH);
    bench.append("a", "2\n");
    assert_eq!(bench.lines(), ["1", "2"]);
    fs::remove_file(bench.path("a.1")).unwrap();
    fs::write(bench.path("a.2.xz"), b"\xfd7zXZ\0 unread lines").unwrap();
    assert!(bench.poll().unwrap_err().to_string().contains("not with gzip"));
}

#[test]
fn a_file_that_is_moved_away_is_followed_until_its_writer_closes_it() {
    let mut bench = Bench::new(json!({ "path": "in/a" }));
    let mut writer = bench.open("a");
    assert_eq!(bench.lines().len(), 0);
    writer.write_all(b"1\n").unwrap();
    bench.rename("a", "../elsewhere");
    bench.append("a", "3\n");
    assert_eq!(bench.lines(), ["1"]);
    writer.write_all(b"2\n").unwrap();
    drop(writer);
    assert_eq!(bench.lines(), ["1", "2", "3"]);
}

#[test]
fn a_copy_of_the_whole_folder_is_resumed() {
    let mut bench = Bench::new(json!({ "path": "in" }));
    bench.append("a.1", "1\n");
    bench.append("a", "2\n");
    assert_eq!(bench.lines(), ["1", "2"]);
    bench.replace("a.1", "1\n");
    bench.replace("a", "2\n3\n");
    bench.restart();
    assert_eq!(bench.lines(), ["1", "2", "3"]);
}

#[test]
fn positions_of_format_1_are_resumed_also_where_rotated_files_had_their_own() {
    let mut bench = Bench::new(json!({ "path": "in" }));
    bench.append("a.1", "1\n2\n");
    bench.append("a", "3\n4\n");
    for (name, read) in [("a.1", "1\n"), ("a", "3\n")] {
        let position = json!({ "offset": 2, "check": crc32fast::hash(read.as_bytes()) });
        bench.stored.push((SplitId::new(format!("in/{name}"), name), position));
    }
    bench.restart();
    assert_eq!(bench.lines(), ["2", "4"]);
}

#[test]
fn the_hole_that_a_writer_leaves_in_a_truncated_file_is_no_line() {
    let mut bench = Bench::new(json!({ "path": "in/a" }));
    let mut writer = File::create(bench.path("a")).unwrap();
    writer.write_all("line\n".repeat(100_000).as_bytes()).unwrap();
    assert_eq!(bench.lines().len(), 100_000);
    fs::copy(bench.path("a"), bench.path("a.1")).and_then(|_| writer.set_len(0)).unwrap();
    writer.write_all(b"next\n").unwrap();
    assert_eq!(bench.lines()[100_000..], ["next"]);
}
