use std::collections::BTreeSet;

use std::time::Duration;

use metrics::Gauge;
use shardgate_api::Bytes;
use shardgate_api::Scope;

use super::*;
use crate::checkpoint::format::state::{decode_key, decode_value};
use crate::state::split_state::Usage;

/// Acts on the record's value as its step's id says.
struct Scripted(&'static str);

fn record(value: &str) -> Record<Payload> {
    Record::new(None, Some(Bytes::copy_from_slice(value.as_bytes()).into()))
}

impl Transform for Scripted {
    fn apply(&self, input: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        let text = String::from_utf8_lossy(input.value.as_mut().unwrap().bytes()?).into_owned();
        match self.0 {
            "split" => text.split(' ').try_for_each(|word| scope.emit(record(word)))?,
            "hold" => {
                scope.put(&text, b"", Some(scope.timer(Clock::Wall, Duration::from_millis(10))))?
            }
            "remember" => {
                scope.put(
                    &text,
                    b"",
                    Some(scope.timer(Clock::Source, Duration::from_millis(10))),
                )?;
                return Ok(Verdict::Keep);
            }
            "toil" => {
                work::spend(text.parse::<usize>().unwrap() * 1_000_000);
                return Ok(Verdict::Keep);
            }
            "check" if text.contains("bad") => return Err(Error::reject("it is bad")),
            "check" if text.contains("bug") => panic!("on purpose"),
            _ => {
                input.value = record(&text.repeat(if text == "huge" { 1 << 20 } else { 2 })).value;
                return Ok(Verdict::Keep);
            }
        }
        Ok(Verdict::Drop)
    }

    fn is_stateful(&self) -> bool {
        true
    }

    fn on_timer(&self, key: &str, scope: &mut dyn Scope) -> Result<()> {
        scope.remove(key);
        if self.0 == "hold" { scope.emit(record(key)) } else { Ok(()) }
    }

    fn drain(&self, key: &str, scope: &mut dyn Scope) -> Result<()> {
        if self.0 == "hold" { self.on_timer(key, scope) } else { Ok(()) }
    }
}

fn chain(ids: &[&'static str], keeps_letters: bool, limit: usize) -> Chain {
    let step = |id: &&'static str| Step {
        kind: id,
        id: (*id).into(),
        is_named: false,
        redacts: false,
        when: None,
        transform: Box::new(Scripted(id)),
    };
    let state = State::new(ids.len(), Usage::new(limit, Gauge::noop()));
    Chain::new(ids.iter().map(step).collect(), keeps_letters, state, None)
}

fn feed(chain: &mut Chain, value: &str) -> Result<(), String> {
    chain.feed(detach(&mut record(value)).unwrap()).map_err(|error| error.to_string())
}

/// The records, the dead letters, and the keys that were put (`+`) or cells that were emptied (`-`).
fn take(chain: &mut Chain) -> [String; 3] {
    let (output, changes) = chain.take(&SplitId::new("stream", "split"));
    let text =
        |record: &Record| String::from_utf8_lossy(record.value.as_ref().unwrap()).into_owned();
    let change = |change: &Change| {
        let cell = decode_key(&change.entry.key).unwrap().cell;
        match &change.entry.value {
            Some(value) => format!("+{}", decode_value(&[], cell, value).unwrap().0),
            None => format!("-{cell}"),
        }
    };
    [
        output.records.iter().map(text).collect::<Vec<_>>(),
        output.letters.iter().map(|letter| text(&letter.original.record)).collect(),
        changes.iter().map(change).collect(),
    ]
    .map(|texts| texts.join(","))
}

#[test]
fn the_work_on_all_parts_of_a_record_counts_towards_one_limit() {
    let mut chain = chain(&["split", "remember", "toil"], true, usize::MAX);
    ["64 64", "50 51 52", "128"].iter().for_each(|value| feed(&mut chain, value).unwrap());
    assert_eq!(take(&mut chain), ["64,64,128", "50 51 52", "+128,+64"]);
}

#[test]
fn a_letter_is_the_record_as_it_came_and_leaves_no_state() {
    let mut chain = chain(&["remember", "double", "check"], true, usize::MAX);
    ["a", "bad"].iter().for_each(|value| feed(&mut chain, value).unwrap());
    assert_eq!(take(&mut chain), ["aaaa", "bad", "+a"]);
}

#[test]
fn a_bad_piece_is_set_aside_without_its_neighbours() {
    let mut chain = chain(&["split", "remember", "check"], true, usize::MAX);
    feed(&mut chain, "a bad b").unwrap();
    assert_eq!(take(&mut chain), ["aa,bb", "bad", "+a,+b"]);
}

#[test]
fn a_record_that_stops_the_task_has_no_effect_at_all() {
    for (keeps_letters, value, cause) in [
        (false, "b bad", "the transform `check`: it is bad"),
        (true, "b bad bug", "the transform `check`: a bug caused a panic"),
        (true, "b c d e f g", "larger than `state_limit`"),
    ] {
        let mut chain = chain(&["split", "remember", "check"], keeps_letters, 300);
        feed(&mut chain, "a").unwrap();
        assert!(feed(&mut chain, value).unwrap_err().contains(cause));
        assert_eq!(take(&mut chain), ["aa", "", "+a"]);
        assert_eq!(feed(&mut chain, "z"), Ok(()));
    }
}

#[test]
fn a_record_that_expands_too_far_is_set_aside_whole() {
    for value in ["huge ".repeat(9), "a ".repeat(200_000), "bad ".repeat(30_000)] {
        let mut chain = chain(&["split", "check"], true, usize::MAX);
        feed(&mut chain, &value).unwrap();
        assert!(take(&mut chain) == ["", &value, ""]);
    }
}

#[test]
fn a_timer_s_output_comes_with_the_change_of_state_that_let_it_go() {
    let mut chain = chain(&["hold", "check"], true, usize::MAX);
    ["a", "bad"].iter().for_each(|value| feed(&mut chain, value).unwrap());
    chain.set_wall_clock(9);
    assert!(!chain.fire().unwrap());
    assert_eq!(take(&mut chain), ["", "", "+a,+bad"]);
    chain.set_wall_clock(10);
    while chain.fire().unwrap() {}
    assert_eq!(take(&mut chain), ["aa", "bad", "-0,-1"]);
}

#[test]
fn entries_that_come_and_go_use_no_more_of_the_store_s_keys_than_there_are_at_once() {
    let (mut chain, mut keys) = (chain(&["hold"], true, usize::MAX), BTreeSet::new());
    for time in 0..1000 {
        chain.set_wall_clock(time);
        feed(&mut chain, &time.to_string()).unwrap();
        chain.fire().unwrap();
        let (_, changes) = chain.take(&SplitId::new("stream", "split"));
        keys.extend(changes.into_iter().map(|change| change.entry.key));
    }
    assert_eq!(keys.len(), 10);
}

#[test]
fn the_source_s_clock_moves_only_with_records_and_never_past_the_wall_s() {
    let mut chain = chain(&["remember"], true, usize::MAX);
    let mut fires_at = |wall, timestamp, value| {
        let mut next = Record::new(None, None);
        next.timestamp = Some(timestamp);
        chain.set_wall_clock(wall);
        chain.expect(&next);
        let fired = chain.fire().unwrap();
        feed(&mut chain, value).map(|()| fired).unwrap()
    };
    assert!(!fires_at(105, 100, "a") && !fires_at(106, 9999, "b") && !fires_at(5000, 109, "c"));
    assert!(fires_at(5000, 110, "d"));
}

#[test]
fn draining_empties_each_step_into_the_next_and_keeps_what_children_need() {
    let mut chain = chain(&["hold", "remember", "hold"], true, usize::MAX);
    ["a", "b"].iter().for_each(|value| feed(&mut chain, value).unwrap());
    let mut cursor = None;
    while chain.drain(&mut cursor).unwrap() {}
    assert_eq!(take(&mut chain), ["a,b", "", "+a,+b"]);
}

#[test]
fn in_a_merge_the_later_write_wins() {
    let state = |value: u8, written| {
        let mut state = State::new(1, Usage::new(usize::MAX, Gauge::noop()));
        state.restore(0, "key", Some(Slot { value: &[value], timer: None, written, cell: 0 }));
        state
    };
    for (mut first, second) in [(state(1, 10), state(2, 20)), (state(2, 20), state(1, 10))] {
        first.inherit(&second);
        assert_eq!(*first.get(0, "key").unwrap().value, [2]);
    }
}
