//! An in-memory sink with faults that its suite must find.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::*;

use crate::{check_sink, json};

#[derive(Default)]
struct Disk {
    /// Prepared output, by task, epoch and number.
    hidden: BTreeMap<(u32, u64, u64), String>,
    visible: String,
}

/// A separate disk for each fault.
static DISKS: Mutex<BTreeMap<String, Disk>> = Mutex::new(BTreeMap::new());

fn disks() -> MutexGuard<'static, BTreeMap<String, Disk>> {
    DISKS.lock().unwrap()
}

#[derive(Clone, Deserialize, JsonSchema)]
struct Files {
    fault: String,
}

impl Files {
    fn disk<T>(&self, work: impl FnOnce(&mut Disk) -> T) -> T {
        work(disks().entry(self.fault.clone()).or_default())
    }
}

impl SinkConfig for Files {
    const TYPE: &'static str = "files";

    fn build(self, _: &Context) -> Result<impl Sink, ConfigError> {
        Ok(self)
    }
}

#[async_trait]
impl Sink for Files {
    async fn open(&self, mut id: WriterId) -> Result<Box<dyn Writer>> {
        match &*self.fault {
            "one name for all epochs" => id.epoch = u64::MAX,
            "one name for all tasks" => id.task = 0,
            _ => {}
        }
        Ok(Box::new(File { sink: self.clone(), id, number: 0, text: String::new() }))
    }

    fn delivery(&self) -> Delivery {
        if self.fault == "buffers" { Delivery::AtLeastOnce } else { Delivery::ExactlyOnce }
    }

    async fn publish(&self, tokens: &[Value]) -> Result<()> {
        let name = serde_json::from_value(tokens[0].clone()).unwrap();
        self.disk(|disk| {
            let text = if self.fault == "copies" {
                disk.hidden.get(&name).cloned()
            } else {
                disk.hidden.remove(&name)
            };
            if text.is_none() && self.fault == "publishes only once" {
                return Err(Error::fail("not found"));
            }
            disk.visible.extend(text);
            Ok(())
        })
    }

    async fn discard_before(&self, id: WriterId) -> Result<()> {
        let is_stale = |epoch: u64| {
            if self.fault == "discards later epochs" { epoch != id.epoch } else { epoch < id.epoch }
        };
        self.disk(|disk| {
            disk.hidden.retain(|(task, epoch, _), _| *task != id.task || !is_stale(*epoch))
        });
        Ok(())
    }
}

struct File {
    sink: Files,
    id: WriterId,
    number: u64,
    text: String,
}

#[async_trait]
impl Writer for File {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        for (index, record) in records.iter().enumerate() {
            match (&record.value, &*self.sink.fault) {
                (Some(value), "reverses") => {
                    self.text.insert_str(0, &String::from_utf8_lossy(value))
                }
                (Some(value), _) => self.text += &String::from_utf8_lossy(value),
                (None, "fails on a tombstone") => return Err(Error::retry("no value")),
                (None, "panics") => panic!("no value"),
                (None, _) => return Ok(Written::Until(index, "no value".into())),
            }
        }
        Ok(Written::All)
    }

    async fn flush(&mut self) -> Result<()> {
        if self.sink.fault == "shows early" {
            self.sink.disk(|disk| disk.visible += &std::mem::take(&mut self.text));
        }
        Ok(())
    }

    async fn prepare(&mut self) -> Result<Vec<Value>> {
        if self.sink.fault == "buffers" {
            return Ok(Vec::new());
        }
        self.number += 1;
        let name = (self.id.task, self.id.epoch, self.number);
        self.sink.disk(|disk| disk.hidden.insert(name, std::mem::take(&mut self.text)));
        Ok(vec![json!(name)])
    }
}

#[test]
fn a_faulty_sink_is_told_its_fault() {
    let check = |fault: &str| {
        let visible = || disks().get(fault).map(|disk| disk.visible.clone()).unwrap_or_default();
        check_sink(
            &Registry::default().sink::<Files>(),
            json!({ "type": "files", "fault": fault }),
            visible,
        )
    };
    super::assert_found(
        check,
        &[
            ("buffers", "Return from `flush` only when all is safely stored"),
            ("shows early", "a reader sees record 0, which is not committed"),
            ("reverses", "after a later one with its key"),
            ("copies", "when tokens are published again: a reader sees record"),
            ("publishes only once", "`Sink::publish` failed: not found"),
            (
                "one name for all epochs",
                "while an earlier writer is still alive: a reader sees record",
            ),
            ("one name for all tasks", "with two tasks: record"),
            ("discards later epochs", "discard only that task's lower epochs"),
            ("fails on a tombstone", "return `Written::Until`"),
            ("panics", "`Writer::write` panicked: no value"),
        ],
    );
}
