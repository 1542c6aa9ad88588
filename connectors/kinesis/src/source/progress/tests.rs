use super::*;

/// The tests give times in minutes from an arbitrary origin.
fn minute(minute: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + minute * 60).unwrap()
}

fn after_record() -> Option<Position> {
    Some(Position::After("7".into()))
}

fn record(progress: &mut Progress, arrival: i64, horizon: i64) {
    let mut batch = Batch::empty();
    (batch.position, batch.read_through) = (after_record(), Some(minute(arrival)));
    progress.advance(&mut batch, minute(horizon), true);
}

fn empty_page(progress: &mut Progress, time: i64, is_clock_checked: bool) {
    let mut batch = Batch::empty();
    batch.read_through = Some(minute(time));
    progress.advance(&mut batch, minute(-1440), is_clock_checked);
}

fn restarted(progress: &Progress) -> Progress {
    let stored = serde_json::to_string(&progress.read_through).unwrap();
    Progress::new(progress.position.clone(), serde_json::from_str(&stored).unwrap())
}

#[test]
fn the_grace_period_is_given_once_and_no_restart_extends_it() {
    let mut progress = Progress::new(None, Some(minute(1440)));
    record(&mut progress, 0, 0);
    assert_eq!(progress.read_through, Some(minute(5)));
    let mut progress = restarted(&progress);
    record(&mut progress, 4, 4);
    assert_eq!(progress.read_through, Some(minute(5)));
    assert_eq!(progress.opening(), after_record());
    record(&mut progress, 6, 5);
    assert_eq!(progress.read_through, Some(minute(6)));
}

#[test]
fn an_edited_position_gets_no_grace_period() {
    let mut progress = Progress::new(after_record(), Some(Timestamp::UNIX_EPOCH));
    record(&mut progress, 0, 0);
    assert_eq!(progress.read_through, Some(minute(0)));
}

#[test]
fn a_shard_is_opened_by_time_only_while_it_is_quiet() {
    let mut progress = Progress::new(None, None);
    record(&mut progress, 0, -1440);
    empty_page(&mut progress, 9, true);
    assert_eq!(restarted(&progress).opening(), after_record());

    empty_page(&mut progress, 60, true);
    let mut progress = restarted(&progress);
    assert_eq!(progress.opening(), Some(Position::At(minute(50))));
    empty_page(&mut progress, 55, true);
    empty_page(&mut progress, 61, true);
    assert_eq!(progress.opening(), Some(Position::At(minute(51))));

    record(&mut progress, 62, -1440);
    assert_eq!(progress.opening(), after_record());
}

#[test]
fn a_time_from_an_unchecked_clock_is_never_opened_at() {
    let mut progress = Progress::new(after_record(), Some(minute(0)));
    empty_page(&mut progress, 0, false);
    empty_page(&mut progress, 60, false);
    assert_eq!(progress.read_through, Some(minute(60)));
    assert_eq!(progress.opening(), after_record());
}

#[test]
fn the_pipeline_s_start_is_never_opened_at_however_much_empty_time_precedes_it() {
    let mut progress = Progress::new(None, Some(minute(0)));
    empty_page(&mut progress, -1400, true);
    empty_page(&mut progress, -1300, true);
    assert_eq!(restarted(&progress).opening(), None);
}

#[test]
fn a_quiet_shard_is_not_opened_before_its_start() {
    let mut progress = Progress::new(Some(Position::At(minute(55))), None);
    empty_page(&mut progress, 0, true);
    empty_page(&mut progress, 60, true);
    assert_eq!(progress.opening(), Some(Position::At(minute(55))));
}
