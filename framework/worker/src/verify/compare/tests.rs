use DeadLetterState::{Discarded, RejectedAgain, Replayed, Waiting};
use Kind::{Foreign, Missing, Reordered, Repeated};

use super::*;

fn origin(index: usize) -> Origin {
    Origin::new(index.to_string().into(), None)
}

/// Each character is a record. Split 1 is a child of split 0, and split 2 is unrelated. A `!` is
/// rejected. In a partition, the records after a `|` may be newer than the checkpoints. `letters`
/// are of split 0.
fn compare(
    splits: [&str; 3],
    partitions: &[&str],
    letters: &[(usize, DeadLetterState)],
) -> Findings {
    let mut comparison = Comparison::new(vec![vec![], vec![0], vec![]], 300).unwrap();
    for (split, values) in splits.into_iter().enumerate() {
        for (index, value) in values.bytes().enumerate() {
            let mut record = Record::new(None, Some(vec![value].into()));
            (record.topic, record.origin) = (Some("t".into()), origin(index));
            match value {
                b'!' => comparison.expect_dead_letter(split, &record.origin).unwrap(),
                _ => comparison.expect(split, &record).unwrap(),
            }
        }
    }
    for (partition, values) in partitions.iter().enumerate() {
        let mut excuse = Excuse::None;
        for (offset, value) in (0..).zip(values.as_bytes().chunks(1)) {
            let (key, headers, create_time) = (None, Vec::new(), None);
            let record =
                ScannedRecord { partition, offset, key, value: Some(value), headers, create_time };
            match value {
                b"|" => excuse = Excuse::MayBeNewer,
                _ => comparison.find("t", partition, &record, excuse).unwrap(),
            }
        }
    }
    for (index, state) in letters {
        comparison.find_dead_letter(0, &origin(*index), *state, false).unwrap();
    }
    comparison.finish(10).unwrap().0
}

fn counts(findings: &Findings) -> Vec<(Kind, u64)> {
    findings.differences.iter().map(|(kind, (count, _))| (*kind, *count)).collect()
}

#[test]
fn each_kind_of_difference_is_told_from_the_others() {
    for (partitions, expected) in [
        (&["abcxdey"][..], &[][..]),
        (&["xacd", "bye"], &[]),
        (&["abc|dexyz"], &[]),
        (&["abxdey"], &[(Missing, 1)]),
        (&["abcxdeyb"], &[(Repeated, 1)]),
        (&["abcxdey", "a"], &[(Repeated, 1)]),
        (&["abcxzdey"], &[(Foreign, 1)]),
        (&["aBcxdey"], &[(Missing, 1), (Foreign, 1)]),
        (&["bacxdey"], &[(Reordered, 1)]),
        (&["abdcxey"], &[(Reordered, 1)]),
    ] {
        assert_eq!(
            counts(&compare(["abc", "de", "xy"], partitions, &[])),
            expected,
            "{partitions:?}"
        );
    }
}

#[test]
fn equal_records_are_counted_and_never_look_reordered_by_chance() {
    for (splits, partitions, expected, unordered) in [
        (["aba", "a", ""], &["abaa"][..], &[][..], 0),
        (["aba", "a", ""], &["baaa"], &[(Reordered, 1)], 0),
        (["ba", "", "ac"], &["acba"], &[], 2),
        (["aba", "", ""], &["ba", "a"], &[], 2),
        (["aba", "", ""], &["ba"], &[(Missing, 1)], 1),
        (["aba", "", ""], &["abaa"], &[(Repeated, 1)], 2),
        (["ab", "", ""], &["|a", "ab"], &[], 1),
    ] {
        let findings = compare(splits, partitions, &[]);
        assert_eq!(
            (&counts(&findings)[..], findings.unordered),
            (expected, unordered),
            "{partitions:?}"
        );
    }
}

#[test]
fn a_dead_letter_explains_only_its_own_record_and_only_once() {
    for (source, topic, letters, expected) in [
        ("a!c", "ac", &[(1, Waiting)][..], &[][..]),
        ("a!c", "ac", &[], &[(Missing, 1)]),
        ("a!c", "ac", &[(1, Waiting), (1, Waiting)], &[(Repeated, 1)]),
        ("a!c", "ac", &[(1, RejectedAgain), (1, Waiting)], &[]),
        ("abc", "ac", &[(1, Discarded)], &[]),
        ("abc", "ac", &[(0, Waiting)], &[(Missing, 1), (Repeated, 1)]),
        ("abc", "acb", &[(1, Replayed)], &[]),
        ("abc", "ac", &[(1, Replayed)], &[(Missing, 1)]),
        ("abc", "cab", &[(1, Replayed)], &[(Reordered, 1)]),
    ] {
        let findings = compare([source, "", ""], &[topic], letters);
        assert_eq!(counts(&findings), expected, "{source} {topic} {letters:?}");
    }
}
