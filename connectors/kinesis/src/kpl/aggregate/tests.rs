use shardgate_kinesis_fake::{aggregate, seal};

use super::*;

const EVERYTHING: RangeInclusive<u128> = 0..=u128::MAX;

fn sealed(message: &[u8]) -> Bytes {
    seal(message).into()
}

fn records(data: &Bytes, range: &RangeInclusive<u128>) -> Vec<(Bytes, Bytes, bool)> {
    let Unpacked::Aggregate(aggregate) = unpack(data, range) else { panic!("not unpacked") };
    aggregate.map(|record| (record.key, record.data, record.in_range)).collect()
}

#[test]
fn an_aggregate_from_an_independent_producer_is_read_with_its_explicit_hash_key() {
    // Output of the Python package aws-kinesis-agg. The second record has the explicit hash key 7.
    let hex = "f3899ac20a05616c6963650a03626f621201371a0708001a036f6e651a06080110001a001a0908001a0574687265654d742d2eb30639e500a3a8a5212ca35c";
    let data: Bytes = (0..hex.len())
        .step_by(2)
        .map(|i| u8::from_str_radix(&hex[i..i + 2], 16).unwrap())
        .collect();
    let expected = [("alice", "one", false), ("bob", "", true), ("alice", "three", false)];
    assert_eq!(
        records(&data, &(7..=7)),
        expected.map(|(key, data, in_range)| (key.into(), data.into(), in_range))
    );
}

#[test]
fn a_shard_s_bounds_are_inclusive() {
    let (data, hash) = (aggregate(&[("key", "x")]).into(), shardgate_kinesis_fake::hash_key("key"));
    let in_range = |range| records(&data, &range)[0].2;
    assert!(in_range(hash..=hash));
    assert!(!in_range(hash + 1..=u128::MAX) && !in_range(0..=hash - 1));
}

#[test]
fn what_only_resembles_an_aggregate_is_plain() {
    let good = aggregate(&[("key", "x")]);
    let (mut wrong_magic, mut wrong_digest) = (good.clone(), good);
    wrong_magic[0] ^= 1;
    wrong_digest[6] ^= 1;
    let without_data = sealed(b"\x0a\x01k\x1a\x02\x08\x00");
    for data in
        [wrong_magic.into(), wrong_digest.into(), sealed(b""), sealed(b"\x0a\x7fcut"), without_data]
    {
        assert!(matches!(unpack(&data, &EVERYTHING), Unpacked::Plain), "{data:?}");
    }
}

#[test]
fn one_bad_index_or_hash_key_rejects_the_whole_aggregate() {
    let good = b"\x0a\x01k\x1a\x05\x08\x00\x1a\x01x";
    for bad in
        [&b"\x1a\x05\x08\x01\x1a\x01x"[..], b"\x1a\x07\x08\x00\x10\x00\x1a\x01x", b"\x12\x02-1"]
    {
        assert!(
            matches!(unpack(&sealed(&[good, bad].concat()), &EVERYTHING), Unpacked::Invalid(_)),
            "{bad:?}"
        );
    }
}
