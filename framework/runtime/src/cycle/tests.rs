use serde_json::json;

use super::*;

const INTERVAL: Duration = Duration::from_millis(100);

fn id() -> SplitId {
    SplitId::new("stream", "shard")
}

fn cycle_with(stage: Stage, position: Option<u64>, now: Instant) -> Cycle {
    let checkpoint =
        Checkpoint { stage, position: position.map(Value::from), ..Checkpoint::new(0, Vec::new()) };
    Cycle::new(INTERVAL, [(id(), checkpoint)], now)
}

fn progress(position: Option<u64>, end: Option<End>) -> Progress {
    Progress { position: position.map(Value::from), end, ..Progress::default() }
}

/// Commits, and returns what was stored.
fn checkpoints(cycle: &mut Cycle, now: Instant) -> Vec<Checkpoint> {
    let (commit, entries) = cycle.begin(now);
    cycle.committed(commit, now);
    let stored = |entry: Entry| match Stored::decode(&entry.key, &entry.value.unwrap()).unwrap() {
        Stored::Split(_, checkpoint) => checkpoint,
        other => panic!("{other:?}"),
    };
    entries.into_iter().map(stored).collect()
}

fn commit(cycle: &mut Cycle, now: Instant) -> Vec<(Stage, Option<Value>)> {
    checkpoints(cycle, now).into_iter().map(|stored| (stored.stage, stored.position)).collect()
}

#[test]
fn a_final_batch_with_records_commits_before_the_end() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, None, now);
    cycle.written(id(), progress(Some(5), Some(End::Drained)), now);
    assert_eq!(commit(&mut cycle, now), [(Stage::Drained, Some(json!(5)))]);
    assert_eq!(cycle.due(), Some(now));
    assert_eq!(commit(&mut cycle, now), [(Stage::Ended, None)]);
    assert_eq!(cycle.due(), None);
}

#[test]
fn an_empty_final_batch_waits_for_the_batch_before_it() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, None, now);
    cycle.written(id(), progress(Some(5), None), now);
    cycle.written(id(), progress(None, Some(End::Drained)), now);
    assert_eq!(commit(&mut cycle, now), [(Stage::Drained, Some(json!(5)))]);
    assert_eq!(commit(&mut cycle, now), [(Stage::Ended, None)]);
}

#[test]
fn a_split_with_nothing_uncommitted_ends_at_once() {
    for position in [None, Some(5)] {
        let now = Instant::now();
        let mut cycle = cycle_with(Stage::Open, position, now);
        cycle.written(id(), progress(None, Some(End::Drained)), now);
        assert_eq!(cycle.due(), Some(now));
        assert_eq!(commit(&mut cycle, now), [(Stage::Ended, None)]);
    }
}

#[test]
fn no_end_is_due_until_the_last_commit_has_succeeded() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, None, now);
    cycle.written(id(), progress(Some(5), Some(End::Drained)), now);
    let _under_way = cycle.begin(now);
    assert_eq!(cycle.due(), None);
}

#[test]
fn recovery_ends_a_drained_split() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Drained, Some(5), now);
    assert_eq!(cycle.due(), Some(now));
    assert_eq!(commit(&mut cycle, now), [(Stage::Ended, None)]);
}

#[test]
fn a_commit_is_due_an_interval_after_its_first_bundle() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, None, now);
    assert_eq!(cycle.due(), None);
    cycle.written(id(), progress(Some(1), None), now);
    assert!(cycle.has_work());
    let later = now + INTERVAL / 2;
    cycle.written(id(), progress(Some(2), None), later);
    assert_eq!(cycle.due(), Some(now + INTERVAL));
    assert_eq!(commit(&mut cycle, later), [(Stage::Open, Some(json!(2)))]);
}

#[test]
fn neither_a_new_split_nor_an_end_waits_for_a_long_interval() {
    let (now, checkpoint) = (Instant::now(), Checkpoint::new(0, Vec::new()));
    for is_end in [false, true] {
        let mut cycle = Cycle::new(Duration::from_secs(300), [(id(), checkpoint.clone())], now);
        cycle.written(id(), progress(Some(1), is_end.then_some(End::Drained)), now);
        if !is_end {
            cycle.announce(SplitId::new("stream", "new"), checkpoint.clone(), now);
        }
        assert_eq!(cycle.due(), Some(now + LINEAGE_DELAY));
    }
}

#[test]
fn an_idle_split_is_stored_once_a_minute_and_keeps_its_position() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, Some(5), now);
    for minute in [now + IDLE_INTERVAL, now + IDLE_INTERVAL * 2] {
        let read_through = Some(Timestamp::UNIX_EPOCH);
        cycle.written(id(), Progress { read_through, ..Progress::default() }, now);
        assert!(!cycle.has_work());
        assert_eq!(cycle.due(), Some(minute));
        assert_eq!(commit(&mut cycle, minute), [(Stage::Open, Some(json!(5)))]);
        assert_eq!(cycle.due(), None);
    }
}

#[test]
fn a_leap_of_an_idle_split_s_time_is_stored_at_once() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, Some(5), now);
    for (minute, due) in [(0, now + IDLE_INTERVAL), (30, now + IDLE_INTERVAL), (61, now)] {
        let read_through = Timestamp::from_second(minute * 60).ok();
        cycle.written(id(), Progress { read_through, ..Progress::default() }, now);
        assert_eq!(cycle.due(), Some(due));
    }
}

#[test]
fn a_cautious_start_doubles_its_interval_up_to_the_configured_one() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, None, now);
    cycle.start_cautiously(Duration::from_millis(30));
    for millis in [30, 60, 100, 100] {
        cycle.written(id(), progress(Some(millis), None), now);
        assert_eq!(cycle.due(), Some(now + Duration::from_millis(millis)));
        commit(&mut cycle, now);
    }
}

#[test]
fn an_end_says_whether_the_split_expired() {
    for (end, expired) in [(End::Drained, false), (End::Expired, true)] {
        let now = Instant::now();
        let mut cycle = cycle_with(Stage::Open, None, now);
        cycle.written(id(), progress(None, Some(end)), now);
        assert_eq!(checkpoints(&mut cycle, now)[0].expired, expired);
    }
}

#[test]
fn an_ended_split_is_kept_only_until_its_state_is_gone() {
    let now = Instant::now();
    let has_state = |has| Progress { has_state: Some(has), ..Progress::default() };
    let mut ended = cycle_with(Stage::Open, None, now);
    ended.written(id(), has_state(true), now);
    commit(&mut ended, now);
    assert!(ended.is_unfinished(&id()));
    ended.written(id(), progress(None, Some(End::Drained)), now);
    let recovered = Cycle::new(INTERVAL, [(id(), checkpoints(&mut ended, now).remove(0))], now);

    for mut cycle in [ended, recovered] {
        assert!(!cycle.is_unfinished(&id()));
        cycle.written(id(), has_state(false), now);
        let [stored] = checkpoints(&mut cycle, now).try_into().unwrap();
        assert_eq!((stored.stage, stored.has_state), (Stage::Ended, false));
        assert!(cycle.splits.is_empty());
    }
    assert!(cycle_with(Stage::Ended, None, now).splits.is_empty());
}

#[test]
fn a_completed_copy_of_the_parents_state_stays_so() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, None, now);
    for (inherited, stored) in [(false, false), (true, true), (false, true)] {
        cycle.written(id(), Progress { inherited, ..progress(Some(1), None) }, now);
        assert_eq!(checkpoints(&mut cycle, now)[0].inherited, stored);
    }
}

fn change(key: &str, value: Option<&str>, is_new: bool) -> Change {
    Change { entry: Entry::new(key.into(), value.map(Into::into)), is_new }
}

#[test]
fn a_timer_s_output_commits_before_the_end() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, Some(5), now);
    cycle.written(id(), Progress { has_output: true, ..progress(None, Some(End::Drained)) }, now);
    assert_eq!(commit(&mut cycle, now), [(Stage::Drained, Some(json!(5)))]);
    assert_eq!(commit(&mut cycle, now), [(Stage::Ended, None)]);
}

#[test]
fn a_commit_stores_the_last_value_of_each_changed_key_and_none_that_came_and_went() {
    let now = Instant::now();
    let mut cycle = cycle_with(Stage::Open, Some(5), now);
    for changes in [
        vec![
            change("kept", Some("1"), true),
            change("brief", Some("1"), true),
            change("old", None, false),
        ],
        vec![
            change("kept", Some("2"), false),
            change("brief", None, false),
            change("old", Some("1"), true),
        ],
        vec![change("old", None, false)],
    ] {
        cycle.written(id(), Progress { changes, ..Progress::default() }, now);
    }
    let (_commit, entries) = cycle.begin(now);
    assert_eq!(
        entries[..2],
        [change("kept", Some("2"), true).entry, change("old", None, true).entry]
    );
    assert_eq!((entries.len(), cycle.begin(now).1.len()), (3, 0));
}

#[test]
fn megabytes_of_state_changes_do_not_wait_for_the_interval() {
    let (now, value) = (Instant::now(), "x".repeat(3 << 20));
    let mut cycle = cycle_with(Stage::Open, Some(5), now);
    for due in [now + INTERVAL, now] {
        let changes = vec![change("key", Some(&value), true)];
        cycle.written(id(), Progress { changes, ..Progress::default() }, now);
        assert_eq!(cycle.due(), Some(due));
    }
}
