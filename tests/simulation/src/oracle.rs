//! Judges each commit. From the positions that it stores follows exactly what it must deliver.
//!
//! It reads checkpoints as `docs/stored-format.md` describes them, with no code of the runtime's.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::Value;
use shardgate_api::Record;

use crate::bucket::Bucket;
use crate::log::Open;
use crate::scenario::{Scenario, SinkKind};
use crate::stream::{Fate, NAME, Position, Put, Stream, fate, late_name};
use crate::transforms::DOUBLE;
use crate::world::Report;

type Verdict = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

/// One value that has come out. `count` is 0 where nothing counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Item {
    pub key: u32,
    pub id: u32,
    count: u32,
}

/// A batch has several.
pub fn items(record: &Record) -> Vec<Item> {
    let text =
        |part| str::from_utf8(Option::as_deref(part).unwrap_or_default()).unwrap_or_default();
    let item = |line: &str| {
        let (id, count) = line.split_once(' ').unwrap_or((line, "0"));
        let [key, id, count] =
            [text(&record.key), id, count].map(|number| number.parse().unwrap_or(u32::MAX));
        Item { key, id, count }
    };
    text(&record.value).lines().map(item).collect()
}

/// Whether sinks reject it. They take every batch.
pub fn is_refused(record: &Record) -> bool {
    record.value.as_ref().is_some_and(|value| !value.ends_with(b"\n"))
        && fate(items(record)[0].id) == Fate::SinkRejects
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Open,
    Drained,
    Ended,
}

#[derive(Clone, Copy)]
struct Stored {
    stage: Stage,
    position: Option<Position>,
    is_expired: bool,
    has_state: bool,
}

#[derive(Default)]
pub struct Oracle {
    scenario: Scenario,
    /// The pinned start, as JSON.
    pin: Option<Value>,
    /// The starts of the streams that have appeared later, and which of their splits are stored.
    late_pins: BTreeMap<String, Value>,
    late_splits: BTreeSet<String>,
    shards: BTreeMap<usize, Stored>,
    generation_keys: BTreeSet<String>,
    is_changing: bool,
    /// Whether the start has an entry of its own, which each generation of format 2 needs.
    has_start_entry: bool,
    /// Each with its shard.
    state_keys: BTreeMap<String, usize>,
    /// By key: what the stored positions cover and has not come out, each with its shard.
    due: BTreeMap<u32, VecDeque<(Item, usize)>>,
    seen: BTreeSet<u32>,
    counts: BTreeMap<u32, u32>,
    /// Committed, in order, and not yet visible.
    unpublished: Vec<Item>,
    /// What an at-least-once sink has: all ids, and each key's highest.
    delivered: (BTreeSet<u32>, BTreeMap<u32, u32>),
}

impl Oracle {
    pub fn new(scenario: Scenario) -> Self {
        Self { scenario, ..Self::default() }
    }

    pub fn is_changing(&self) -> bool {
        self.is_changing
    }

    /// A worker that is out of date knows nothing of an edit, but then commits nothing either.
    pub fn may_open(&self, shard: usize, stream: &Stream) -> Verdict {
        if self.scenario.is_orderly() { self.parents_have_ended(shard, stream) } else { Ok(()) }
    }

    /// A worker that is out of date may know a start that an edit has deleted.
    pub fn may_open_late(&self, stream: &str, position: Option<&Value>) -> Verdict {
        require!(
            self.scenario.edits_offsets
                || position.is_some() && position == self.late_pins.get(stream),
            "G5: {stream} is opened at {position:?}, which is not its start"
        );
        Ok(())
    }

    fn parents_have_ended(&self, shard: usize, stream: &Stream) -> Verdict {
        for parent in &stream.shards[shard].parents {
            // One that expired before anyone had read it is not waited for, though a stale listing may store it.
            let is_over = |stored: &Stored| stored.stage == Stage::Ended;
            let is_unread =
                |stored: &Stored| stored.position.is_none() || self.scenario.edits_offsets;
            let stored = self.shards.get(parent);
            let is_lost = stream.shards[*parent].expired.is_some() && stored.is_none_or(is_unread);
            require!(
                is_lost || stored.is_some_and(is_over),
                "G2: shard {shard} is read before the end of its parent {parent} is committed"
            );
        }
        Ok(())
    }

    pub fn committed(
        &mut self,
        open: Open,
        stream: &Stream,
        bucket: &Bucket,
        report: &mut Report,
    ) -> Verdict {
        let Open { entries, mut output, mut letters, .. } = open;
        let (mut splits, mut is_by_operator) = (Vec::new(), false);
        for (_, entry) in entries {
            let parse =
                |json| serde_json::from_slice::<Value>(json).map_err(|error| error.to_string());
            let (key, value) = (parse(&entry.key)?, entry.value.as_deref().map(parse).transpose()?);
            let shard =
                key[2].as_str().and_then(|name| name.parse::<usize>().ok()).unwrap_or_default();
            match (key[0].as_str().unwrap_or_default(), value) {
                ("split", value) if key[1] != NAME => {
                    let stream = key[1].as_str().unwrap_or_default().to_owned();
                    if value.is_none() {
                        self.late_splits.remove(&stream);
                    } else {
                        require!(
                            self.late_pins.contains_key(&stream),
                            "G5: {stream} is stored before its start"
                        );
                        self.late_splits.insert(stream);
                    }
                }
                ("start", value) => self.start(key[1].as_str().unwrap_or_default(), value)?,
                ("split", value) => {
                    splits.push((shard, value.as_ref().map(read_checkpoint).transpose()?))
                }
                ("state", Some(_)) => drop(self.state_keys.insert(key.to_string(), shard)),
                ("state", None) => drop(self.state_keys.remove(&key.to_string())),
                ("generation", Some(value)) => {
                    is_by_operator = true;
                    self.generation(&key, &value, report)?;
                }
                ("prepared", Some(value)) => {
                    let object = serde_json::from_value(value["token"].clone())
                        .ok()
                        .and_then(|name| bucket.hidden.get(&name));
                    let object = object
                        .ok_or(format!("G6: the committed object {} is gone", value["token"]))?;
                    output.extend(object);
                    self.unpublished.extend(object);
                }
                ("prepared" | "writer", _) => {}
                _ => return Err(format!("{key} is no key that may be written or deleted")),
            }
        }

        let mut due_letters = Vec::new();
        if is_by_operator && !splits.is_empty() {
            report.note("offsets are edited", "");
        }
        for (shard, new) in splits.iter().filter(|_| !is_by_operator) {
            let new = new.ok_or(format!("G3: a task deletes the checkpoint of shard {shard}"))?;
            for put in self.advance(*shard, new, stream)? {
                due_letters.extend(self.foresee(*put, *shard));
            }
        }
        for (shard, new) in splits {
            match new {
                Some(new) => self.shards.insert(shard, new),
                None => self.shards.remove(&shard),
            };
        }
        let is_owned =
            |shard: &&usize| self.shards.get(shard).is_some_and(|stored| stored.has_state);
        if let Some(shard) = self.state_keys.values().find(|shard| !is_owned(shard)) {
            return Err(format!("shard {shard} has state, which its checkpoint denies"));
        }
        letters.sort_unstable();
        due_letters.sort_unstable();
        require!(
            letters == due_letters,
            "G6: the dead letters are {letters:?}, where the positions call for {due_letters:?}"
        );
        self.match_output(&output)
    }

    fn generation(&mut self, key: &Value, value: &Value, report: &mut Report) -> Verdict {
        require!(
            self.generation_keys.insert(key.to_string()),
            "the generation {key} is overwritten"
        );
        self.is_changing = key[2] == "changing";
        if value["version"] == 1 {
            self.pin = Some(value["starts"][NAME]["position"].clone());
            return Ok(());
        }
        if self.scenario.begins_in_format_1 && key[1] == 2 && self.is_changing {
            report.note("the format is migrated", "");
        }
        require!(
            self.has_start_entry || self.pin.is_none() && value["definition"].is_null(),
            "G5: a generation has no start"
        );
        Ok(())
    }

    fn start(&mut self, stream: &str, value: Option<Value>) -> Verdict {
        let Some(new) = value.as_ref().map(|value| &value["position"]) else {
            require!(self.is_changing, "G5: the start of {stream} is deleted outside an edit");
            if stream == NAME {
                (self.pin, self.due, self.seen, self.counts) = Default::default();
                self.has_start_entry = false;
            }
            self.late_pins.remove(stream);
            return Ok(());
        };
        self.has_start_entry |= stream == NAME;
        let pin = match stream {
            NAME => self.pin.get_or_insert_with(|| new.clone()),
            late => self.late_pins.entry(late.to_owned()).or_insert_with(|| new.clone()),
        };
        require!(pin == new, "G5: the start of {stream} has moved to {new}");
        Ok(())
    }

    fn index(&self, shard: usize, position: Option<Position>, stream: &Stream) -> usize {
        let start = || serde_json::from_value(self.pin.clone()?).ok();
        stream.shards[shard].index(position.or_else(start))
    }

    /// Checks a task's new checkpoint against the stored one. Returns the records between them.
    fn advance<'a>(
        &self,
        shard: usize,
        new: Stored,
        stream: &'a Stream,
    ) -> Result<&'a [Put], String> {
        let model = &stream.shards[shard];
        let Some(old) = self.shards.get(&shard) else {
            require!(
                new.stage == Stage::Open && new.position.is_none(),
                "shard {shard} is read before it is stored"
            );
            return Ok(&[]);
        };
        let (from, to) =
            (self.index(shard, old.position, stream), self.index(shard, new.position, stream));
        require!(
            old.stage != Stage::Ended || new.stage == Stage::Ended,
            "G3: shard {shard} goes on after its end"
        );
        require!(
            new.stage != Stage::Ended || new.position.is_none(),
            "G3: the end of shard {shard} has a position"
        );
        if new.stage != Stage::Open && old.stage == Stage::Open {
            let last = if new.stage == Stage::Ended { from } else { to };
            require!(model.is_closed, "G3: shard {shard} ends while it is open");
            require!(
                new.is_expired && model.expired.is_some() || last == model.records.len(),
                "G3, G6: shard {shard} ends before its last position is committed"
            );
        }
        if new.stage == Stage::Ended {
            let is_held = self.due.values().flatten().any(|(_, of)| *of == shard);
            require!(!is_held, "G3: shard {shard} ends before all its output is committed");
            return Ok(&[]);
        }
        require!(from <= to, "G1: shard {shard} goes back from {from} to {to}");
        require!(
            old.stage == Stage::Open || from == to && new.stage == old.stage,
            "G3: shard {shard} moves after it was drained"
        );
        if from < to {
            self.parents_have_ended(shard, stream)?;
        }
        Ok(&model.records[from..to])
    }

    /// Notes the record's output as due. Returns its id if it is to be a dead letter.
    fn foresee(&mut self, Put { id, key, .. }: Put, shard: usize) -> Option<u32> {
        let transforms = self.scenario.transforms;
        let ids = match fate(id) {
            Fate::SourceSkips => return None,
            Fate::SourceRejects => return Some(id),
            Fate::TransformRejects if transforms.sorts => return Some(id),
            _ if transforms.dedupes && !self.seen.insert(id) => return None,
            Fate::TransformDrops if transforms.sorts => return None,
            Fate::TransformDoubles if transforms.sorts => vec![id + DOUBLE, id],
            _ => vec![id],
        };
        for id in ids {
            let count = self.counts.entry(key).or_default();
            *count += u32::from(transforms.counts);
            if fate(id) == Fate::SinkRejects && !transforms.batches {
                return Some(id);
            }
            self.due.entry(key).or_default().push_back((Item { key, id, count: *count }, shard));
        }
        None
    }

    fn match_output(&mut self, output: &[Item]) -> Verdict {
        for item in output {
            let due = self.due.entry(item.key).or_default();
            // Shards whose link has expired or was edited can share a key in one commit.
            let shard = due.iter().find(|(each, _)| each == item).map(|(_, shard)| *shard);
            let place = due
                .iter()
                .position(|(_, of)| Some(*of) == shard)
                .filter(|_| !self.scenario.is_orderly());
            let next = due.remove(place.unwrap_or(0)).map(|(next, _)| next);
            require!(
                next == Some(*item),
                "G1, G2: {item:?} comes out, where the positions call for {next:?}"
            );
        }
        if self.scenario.sink == SinkKind::AtLeastOnce {
            self.due
                .values_mut()
                .for_each(|due| due.retain(|(item, _)| !self.delivered.0.contains(&item.id)));
        }
        let missing =
            self.due.values().flatten().next().filter(|_| !self.scenario.transforms.batches);
        require!(missing.is_none(), "G1: a position is committed without {missing:?}");
        Ok(())
    }

    pub fn published(&mut self, object: &[Item]) -> Verdict {
        for item in object {
            let is_next = |each: &Item| {
                if self.scenario.is_orderly() { each.key == item.key } else { each == item }
            };
            let next = self
                .unpublished
                .iter()
                .position(is_next)
                .map(|place| self.unpublished.remove(place));
            require!(
                next == Some(*item),
                "G1, G2: {item:?} is published, where {next:?} is committed"
            );
        }
        Ok(())
    }

    pub fn delivered(&mut self, items: &[Item]) -> Verdict {
        let (all, highest) = &mut self.delivered;
        for item in items.iter().filter(|item| all.insert(item.id)) {
            let before = highest.insert(item.key, item.id % DOUBLE);
            // A retry keeps its id, and comes first where the start has left the original out.
            let is_by_id = self.scenario.is_orderly()
                && !(self.scenario.transforms.dedupes && self.scenario.starts_at_latest);
            require!(
                !is_by_id || before <= Some(item.id % DOUBLE),
                "G2: {item:?} first arrives after {before:?}"
            );
        }
        Ok(())
    }

    /// What is left to do, if anything.
    pub fn backlog(&self, stream: &Stream) -> Verdict {
        require!(self.pin.is_some(), "no generation is ready");
        for late in (0..stream.late_streams).map(late_name) {
            require!(self.late_splits.contains(&late), "G5: {late} is never read");
        }
        for (index, shard) in stream.shards.iter().enumerate() {
            let is_done = match self.shards.get(&index) {
                None => shard.expired.is_some(),
                Some(stored) if shard.is_closed => stored.stage == Stage::Ended,
                Some(stored) => self.index(index, stored.position, stream) == shard.records.len(),
            };
            require!(is_done, "G5: shard {index} is not read to its end");
            require!(
                !shard.is_closed || !self.state_keys.values().any(|of| *of == index),
                "G7: shard {index} keeps its state"
            );
        }
        let missing =
            self.due.values().flatten().map(|(item, _)| item).chain(&self.unpublished).next();
        require!(missing.is_none(), "G6: {missing:?} never comes out");
        Ok(())
    }
}

fn read_checkpoint(value: &Value) -> Result<Stored, String> {
    let stage = match value["stage"].as_str() {
        Some("open") => Stage::Open,
        Some("drained") => Stage::Drained,
        Some("SHARD_END") => Stage::Ended,
        _ => return Err(format!("{value} has no stage")),
    };
    let position =
        serde_json::from_value(value["position"].clone()).map_err(|error| error.to_string())?;
    let [is_expired, has_state] = ["expired", "has_state"].map(|flag| value[flag] == true);
    Ok(Stored { stage, position, is_expired, has_state })
}
