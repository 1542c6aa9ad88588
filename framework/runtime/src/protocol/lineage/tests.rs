use serde_json::json;

use super::*;

const OURS: u32 = 0;
const THEIRS: u32 = u32::MAX;

fn id(name: &str) -> SplitId {
    SplitId::new("stream", name)
}

fn split(name: &str, placement: u32, parents: &[&str]) -> Split {
    let mut split = Split::new(id(name), placement);
    split.parents = parents.iter().map(|&parent| parent.into()).collect();
    split
}

fn at(stage: Stage, placement: u32) -> Checkpoint {
    Checkpoint { stage, ..Checkpoint::new(placement, Vec::new()) }
}

fn second(second: i64) -> Option<Timestamp> {
    Timestamp::from_second(second).ok()
}

/// Task 0 of 2, on a stream that was pinned at second 100.
fn lineage(stored: &[(&str, Checkpoint)]) -> Lineage {
    let pin = ResolvedStart {
        setting: "latest".into(),
        position: Some(json!("pin")),
        pinned_at: second(100).unwrap(),
        oldest: second(10),
    };
    Lineage::new(
        0,
        2,
        [("stream".into(), pin)].into(),
        stored.iter().map(|(name, checkpoint)| (id(name), checkpoint.clone())).collect(),
    )
}

/// Lists, and lets what that stores come back through the log.
fn list(lineage: &mut Lineage, listing: &[Split]) {
    for (id, checkpoint) in lineage.listed(listing, Instant::now(), Instant::now()) {
        lineage.observe(id, checkpoint);
    }
}

fn released(lineage: &mut Lineage) -> Vec<String> {
    lineage.release().iter().map(|split| split.id.name.to_string()).collect()
}

#[test]
fn a_split_is_released_once_and_only_after_it_is_stored() {
    let mut lineage = lineage(&[]);
    let listing = [split("a", OURS, &[]), split("b", THEIRS, &[])];
    let [(id, checkpoint)] =
        lineage.listed(&listing, Instant::now(), Instant::now()).try_into().unwrap();
    assert!(
        lineage.listed(&listing, Instant::now(), Instant::now()).is_empty()
            && lineage.release().is_empty()
    );
    lineage.observe(id.clone(), checkpoint.clone());
    assert_eq!(released(&mut lineage), ["a"]);
    lineage.observe(id, checkpoint);
    list(&mut lineage, &listing);
    assert!(lineage.release().is_empty());
}

#[test]
fn a_merged_child_waits_for_the_stored_ends_of_both_parents() {
    let mut lineage = lineage(&[]);
    list(
        &mut lineage,
        &[split("a", THEIRS, &[]), split("b", THEIRS, &[]), split("child", OURS, &["a", "b"])],
    );
    assert!(lineage.release().is_empty());
    lineage.observe(id("a"), at(Stage::Ended, THEIRS));
    assert!(lineage.release().is_empty());
    lineage.observe(id("b"), at(Stage::Drained, THEIRS));
    assert!(lineage.release().is_empty());
    lineage.observe(id("b"), at(Stage::Ended, THEIRS));
    assert_eq!(released(&mut lineage), ["child"]);
}

#[test]
fn a_parent_that_nobody_met_holds_its_child_up_only_while_it_is_listed() {
    let mut lineage = lineage(&[]);
    list(&mut lineage, &[split("parent", THEIRS, &[]), split("child", OURS, &["parent"])]);
    assert!(lineage.release().is_empty());
    list(&mut lineage, &[split("child", OURS, &["parent"])]);
    assert_eq!(released(&mut lineage), ["child"]);
}

#[test]
fn a_vanished_parent_that_the_log_shows_late_must_still_be_ended_by_its_owner() {
    let mut lineage = lineage(&[]);
    let [(child, checkpoint)] = lineage
        .listed(&[split("child", OURS, &["parent"])], Instant::now(), Instant::now())
        .try_into()
        .unwrap();
    lineage.observe(id("parent"), at(Stage::Open, THEIRS));
    lineage.observe(child, checkpoint);
    assert!(lineage.release().is_empty());
    lineage.observe(id("parent"), at(Stage::Ended, THEIRS));
    assert_eq!(released(&mut lineage), ["child"]);
}

#[test]
fn a_listing_brings_back_no_finished_split_and_hides_no_open_one() {
    let stored = [
        ("ended", at(Stage::Ended, OURS)),
        ("drained", at(Stage::Drained, OURS)),
        ("vanished", at(Stage::Open, OURS)),
    ];
    let mut lineage = lineage(&stored);
    assert!(
        lineage
            .listed(
                &[split("ended", OURS, &[]), split("drained", OURS, &[])],
                Instant::now(),
                Instant::now()
            )
            .is_empty()
    );
    assert_eq!(released(&mut lineage), ["vanished"]);
}

#[test]
fn splits_of_a_stream_that_is_no_longer_read_are_left_alone() {
    let mut lineage = lineage(&[("a", at(Stage::Open, OURS))]);
    let listing = [Split::new(SplitId::new("other", "a"), THEIRS)];
    list(&mut lineage, &listing);
    assert!(lineage.release().is_empty());
}

#[test]
fn a_new_stream_waits_for_its_start_and_holds_up_no_other() {
    let mut lineage = lineage(&[]);
    let listing = [split("a", OURS, &[]), Split::new(SplitId::new("new", "b"), OURS)];
    list(&mut lineage, &listing);
    assert_eq!(released(&mut lineage), ["a"]);
    assert!(lineage.lacks_start() && lineage.announced.is_empty());

    let pin = ResolvedStart { position: Some(json!("late")), ..lineage.starts["stream"].clone() };
    lineage.observe_start("new".into(), pin);
    assert!(!lineage.lacks_start());
    list(&mut lineage, &listing);
    assert_eq!(lineage.release()[0].position, Some(json!("late")));
}

#[test]
fn a_split_without_a_position_starts_at_the_pin_and_no_earlier_than_its_parent_ended() {
    let parent = Checkpoint { read_through: second(200), ..at(Stage::Ended, THEIRS) };
    let begun =
        Checkpoint { position: Some(json!(7)), read_through: second(50), ..at(Stage::Open, OURS) };
    let mut lineage = lineage(&[("parent", parent), ("begun", begun)]);
    list(&mut lineage, &[split("child", OURS, &["parent"]), split("root", OURS, &[])]);
    let places = lineage.release().into_iter();
    let places = places.map(|at| (at.id, at.position.unwrap(), at.read_through, at.behind_since));
    assert_eq!(
        places.collect::<Vec<_>>(),
        [
            (id("begun"), json!(7), second(50), second(50)),
            (id("child"), json!("pin"), second(200), second(200)),
            (id("root"), json!("pin"), second(100), second(10)),
        ]
    );
}

#[test]
fn a_child_inherits_from_each_parent_with_state_until_its_copy_is_stored() {
    let child =
        |inherited| Checkpoint { inherited, ..Checkpoint::new(OURS, vec!["a".into(), "b".into()]) };
    let mut lineage = lineage(&[
        ("a", Checkpoint { has_state: true, ..at(Stage::Ended, THEIRS) }),
        ("b", at(Stage::Ended, THEIRS)),
        ("copied", child(true)),
        ("new", child(false)),
    ]);
    list(&mut lineage, &[split("new", OURS, &["a", "b"])]);
    let inherits: Vec<_> = lineage.release().into_iter().map(|at| at.inherits).collect();
    assert_eq!(inherits, [vec![], vec![id("a")]]);
}

#[test]
fn a_split_with_state_in_a_stream_that_is_no_longer_read_is_released_as_dormant() {
    let mut lineage = lineage(&[("a", Checkpoint { has_state: true, ..at(Stage::Open, OURS) })]);
    assert!(lineage.release().is_empty());
    list(&mut lineage, &[]);
    assert!(lineage.release()[0].is_dormant);
    assert!(lineage.wakes_dormant(&[split("a", OURS, &[])]) && !lineage.wakes_dormant(&[]));
}

#[test]
fn a_stream_counts_as_vanished_while_listings_lack_it() {
    let mut lineage = lineage(&[]);
    let listing = [split("a", OURS, &[])];
    for (listing, vanished) in [(&listing[..], 0), (&[], 1), (&listing, 0)] {
        list(&mut lineage, listing);
        lineage.release();
        assert_eq!(lineage.vanished_streams(), vanished);
    }
}

#[test]
fn an_own_split_that_this_task_did_not_store_shows_a_rival() {
    let mut lineage = lineage(&[]);
    lineage.listed(&[split("a", OURS, &[])], Instant::now(), Instant::now());
    assert!(!lineage.is_from_rival(&id("a"), &at(Stage::Open, OURS)));
    assert!(!lineage.is_from_rival(&id("b"), &at(Stage::Open, THEIRS)));
    assert!(lineage.is_from_rival(&id("c"), &at(Stage::Open, OURS)));
}

#[test]
fn a_listing_that_lacks_the_child_too_says_nothing_of_its_parent_unless_that_lasts() {
    let child = Checkpoint::new(OURS, vec!["parent".into()]);
    let (mut lineage, now) = (lineage(&[("child", child)]), Instant::now());
    let listing = [split("other", THEIRS, &[])];
    assert!(lineage.listed(&listing, now, now).is_empty());
    // It has waited for the task for long.
    assert!(lineage.listed(&listing, now + STALE_FOR / 2, now + STALE_FOR).is_empty());
    let [(_, stored)] =
        lineage.listed(&listing, now + STALE_FOR, now + STALE_FOR).try_into().unwrap();
    assert_eq!(stored.unlisted_parents, ["parent".into()]);
}
