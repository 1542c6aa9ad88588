use serde_json::json;

use super::*;

const INTERVAL: Duration = Duration::from_millis(100);

fn id() -> SplitId {
    SplitId::new("stream", "shard")
}

fn pending_with(stage: Stage, position: Option<u64>, now: Instant) -> PendingCheckpoint {
    let checkpoint =
        Checkpoint { stage, position: position.map(Value::from), ..Checkpoint::new(0, Vec::new()) };
    PendingCheckpoint::new(INTERVAL, [(id(), checkpoint)], now)
}

fn progress(position: Option<u64>, end: Option<End>) -> Progress {
    Progress { position: position.map(Value::from), end, ..Progress::default() }
}

/// Commits, and returns what was stored.
fn checkpoints(pending: &mut PendingCheckpoint, now: Instant) -> Vec<Checkpoint> {
    let (commit, entries) = pending.begin(now);
    commit.succeeded(now);
    let stored = |entry: Entry| match Stored::decode(&entry.key, &entry.value.unwrap()).unwrap() {
        Stored::Split(_, checkpoint) => checkpoint,
        other => panic!("{other:?}"),
    };
    entries.into_iter().map(stored).collect()
}

fn commit(pending: &mut PendingCheckpoint, now: Instant) -> Vec<(Stage, Option<Value>)> {
    checkpoints(pending, now).into_iter().map(|stored| (stored.stage, stored.position)).collect()
}

#[test]
fn a_final_batch_with_records_commits_before_the_end() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, None, now);
    pending.written(id(), progress(Some(5), Some(End::Drained)), now);
    assert_eq!(commit(&mut pending, now), [(Stage::Drained, Some(json!(5)))]);
    assert_eq!(pending.due(), Some(now));
    assert_eq!(commit(&mut pending, now), [(Stage::Ended, None)]);
    assert_eq!(pending.due(), None);
}

#[test]
fn an_empty_final_batch_waits_for_the_batch_before_it() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, None, now);
    pending.written(id(), progress(Some(5), None), now);
    pending.written(id(), progress(None, Some(End::Drained)), now);
    assert_eq!(commit(&mut pending, now), [(Stage::Drained, Some(json!(5)))]);
    assert_eq!(commit(&mut pending, now), [(Stage::Ended, None)]);
}

#[test]
fn a_split_with_nothing_uncommitted_ends_at_once() {
    for position in [None, Some(5)] {
        let now = Instant::now();
        let mut pending = pending_with(Stage::Open, position, now);
        pending.written(id(), progress(None, Some(End::Drained)), now);
        assert_eq!(pending.due(), Some(now));
        assert_eq!(commit(&mut pending, now), [(Stage::Ended, None)]);
    }
}

#[test]
fn no_end_is_due_until_the_last_commit_has_succeeded() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, None, now);
    pending.written(id(), progress(Some(5), Some(End::Drained)), now);
    let _under_way = pending.begin(now);
    assert_eq!(pending.due(), None);
}

#[test]
fn recovery_ends_a_drained_split() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Drained, Some(5), now);
    assert_eq!(pending.due(), Some(now));
    assert_eq!(commit(&mut pending, now), [(Stage::Ended, None)]);
}

#[test]
fn a_commit_is_due_an_interval_after_its_first_bundle() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, None, now);
    assert_eq!(pending.due(), None);
    pending.written(id(), progress(Some(1), None), now);
    assert!(pending.has_work());
    let later = now + INTERVAL / 2;
    pending.written(id(), progress(Some(2), None), later);
    assert_eq!(pending.due(), Some(now + INTERVAL));
    assert_eq!(commit(&mut pending, later), [(Stage::Open, Some(json!(2)))]);
}

#[test]
fn neither_a_new_split_nor_an_end_waits_for_a_long_interval() {
    let (now, checkpoint) = (Instant::now(), Checkpoint::new(0, Vec::new()));
    for is_end in [false, true] {
        let mut pending =
            PendingCheckpoint::new(Duration::from_secs(300), [(id(), checkpoint.clone())], now);
        pending.written(id(), progress(Some(1), is_end.then_some(End::Drained)), now);
        if !is_end {
            pending.announce(SplitId::new("stream", "new"), checkpoint.clone(), now);
        }
        assert_eq!(pending.due(), Some(now + LINEAGE_DELAY));
    }
}

#[test]
fn an_idle_split_is_stored_once_a_minute_and_keeps_its_position() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, Some(5), now);
    for minute in [now + IDLE_INTERVAL, now + IDLE_INTERVAL * 2] {
        let read_through = Some(Timestamp::UNIX_EPOCH);
        pending.written(id(), Progress { read_through, ..Progress::default() }, now);
        assert!(!pending.has_work());
        assert_eq!(pending.due(), Some(minute));
        assert_eq!(commit(&mut pending, minute), [(Stage::Open, Some(json!(5)))]);
        assert_eq!(pending.due(), None);
    }
}

#[test]
fn a_leap_of_an_idle_split_s_time_is_stored_at_once() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, Some(5), now);
    for (minute, due) in [(0, now + IDLE_INTERVAL), (30, now + IDLE_INTERVAL), (61, now)] {
        let read_through = Timestamp::from_second(minute * 60).ok();
        pending.written(id(), Progress { read_through, ..Progress::default() }, now);
        assert_eq!(pending.due(), Some(due));
    }
}

#[test]
fn a_cautious_start_doubles_its_interval_up_to_the_configured_one() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, None, now);
    pending.start_cautiously(Duration::from_millis(30));
    for millis in [30, 60, 100, 100] {
        pending.written(id(), progress(Some(millis), None), now);
        assert_eq!(pending.due(), Some(now + Duration::from_millis(millis)));
        commit(&mut pending, now);
    }
}

#[test]
fn an_end_says_whether_the_split_expired() {
    for (end, expired) in [(End::Drained, false), (End::Expired, true)] {
        let now = Instant::now();
        let mut pending = pending_with(Stage::Open, None, now);
        pending.written(id(), progress(None, Some(end)), now);
        assert_eq!(checkpoints(&mut pending, now)[0].expired, expired);
    }
}

#[test]
fn an_ended_split_is_kept_only_until_its_state_is_gone() {
    let now = Instant::now();
    let has_state = |has| Progress { has_state: Some(has), ..Progress::default() };
    let mut ended = pending_with(Stage::Open, None, now);
    ended.written(id(), has_state(true), now);
    commit(&mut ended, now);
    assert!(ended.is_unfinished(&id()));
    ended.written(id(), progress(None, Some(End::Drained)), now);
    let recovered =
        PendingCheckpoint::new(INTERVAL, [(id(), checkpoints(&mut ended, now).remove(0))], now);

    for mut pending in [ended, recovered] {
        assert!(!pending.is_unfinished(&id()));
        pending.written(id(), has_state(false), now);
        let [stored] = checkpoints(&mut pending, now).try_into().unwrap();
        assert_eq!((stored.stage, stored.has_state), (Stage::Ended, false));
        assert!(pending.splits.is_empty());
    }
    assert!(pending_with(Stage::Ended, None, now).splits.is_empty());
}

#[test]
fn a_completed_copy_of_the_parents_state_stays_so() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, None, now);
    for (inherited, stored) in [(false, false), (true, true), (false, true)] {
        pending.written(id(), Progress { inherited, ..progress(Some(1), None) }, now);
        assert_eq!(checkpoints(&mut pending, now)[0].inherited, stored);
    }
}

fn change(key: &str, value: Option<&str>, is_new: bool) -> Change {
    Change { entry: Entry::new(key.into(), value.map(Into::into)), is_new }
}

#[test]
fn a_timer_s_output_commits_before_the_end() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, Some(5), now);
    pending.written(id(), Progress { has_output: true, ..progress(None, Some(End::Drained)) }, now);
    assert_eq!(commit(&mut pending, now), [(Stage::Drained, Some(json!(5)))]);
    assert_eq!(commit(&mut pending, now), [(Stage::Ended, None)]);
}

#[test]
fn a_commit_stores_the_last_value_of_each_changed_key_and_none_that_came_and_went() {
    let now = Instant::now();
    let mut pending = pending_with(Stage::Open, Some(5), now);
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
        pending.written(id(), Progress { changes, ..Progress::default() }, now);
    }
    let (_commit, entries) = pending.begin(now);
    assert_eq!(
        entries[..2],
        [change("kept", Some("2"), true).entry, change("old", None, true).entry]
    );
    assert_eq!((entries.len(), pending.begin(now).1.len()), (3, 0));
}

#[test]
fn megabytes_of_state_changes_do_not_wait_for_the_interval() {
    let (now, value) = (Instant::now(), "x".repeat(3 << 20));
    let mut pending = pending_with(Stage::Open, Some(5), now);
    for due in [now + INTERVAL, now] {
        let changes = vec![change("key", Some(&value), true)];
        pending.written(id(), Progress { changes, ..Progress::default() }, now);
        assert_eq!(pending.due(), Some(due));
    }
}
