use shardgate_kinesis_fake::{aggregate, hash_key};

use super::*;

/// A page from a shard whose hash key range holds only the key "in". Sequence numbers start at 1.
fn page(
    data: Vec<Vec<u8>>,
    from: Option<Position>,
    deaggregate: bool,
    out_of_range: OutOfRange,
) -> Page {
    let record = |(index, data): (usize, Vec<u8>)| KinesisRecord {
        sequence_number: (index + 1).to_string().into(),
        key: "outer".into(),
        data: data.into(),
        arrival: Some(1_769_846_400_123),
    };
    let options = RecordOptions {
        deaggregate,
        out_of_range,
        metadata_headers: false,
        out_of_range_records: Counter::noop(),
        has_warned: AtomicBool::new(false),
    };
    let range = hash_key("in")..=hash_key("in");
    let shard_context =
        ShardContext::new(Arc::new(options), &SplitId::new("stream", "shard"), range);
    Page::new(data.into_iter().enumerate().map(record).collect(), from, Arc::new(shard_context))
}

fn batch_under(mut page: Page, distribution: Distribution) -> Batch<Position> {
    page.set_distribution(distribution);
    page.next_batch()
}

fn values(batch: &Batch<Position>) -> Vec<&str> {
    batch
        .records
        .iter()
        .map(|record| str::from_utf8(record.value.as_ref().unwrap()).unwrap())
        .collect()
}

#[test]
fn each_rule_treats_strays_its_own_way_and_the_position_advances_under_all() {
    for (rule, expected) in [
        (OutOfRange::Keep, &["a", "b", "c"][..]),
        (OutOfRange::DropRecord, &["a", "c"]),
        (OutOfRange::DropAggregate, &[]),
    ] {
        let data = vec![aggregate(&[("in", "a"), ("out", "b"), ("in", "c")])];
        let batch = batch_under(page(data, None, true, rule), Distribution::ByKey);
        assert_eq!(values(&batch), expected);
        assert_eq!(batch.position, Some(Position::After("1".into())));
    }
}

#[test]
fn nothing_is_dropped_or_passed_before_the_distribution_is_known_and_nothing_under_auto() {
    for rule in [OutOfRange::DropRecord, OutOfRange::DropAggregate] {
        let data = vec![b"a".to_vec(), aggregate(&[("in", "b"), ("out", "c")])];
        let mut page = page(data, None, true, rule);
        let batch = page.next_batch();
        assert_eq!(values(&batch), ["a"]);
        assert_eq!(batch.position, Some(Position::After("1".into())));
        assert!(page.needs_distribution() && !page.is_finished());
        assert_eq!(values(&batch_under(page, Distribution::Auto)), ["b", "c"]);
    }
}

#[test]
fn an_aggregate_that_its_first_key_did_not_place_is_kept_whole() {
    for rule in [OutOfRange::DropRecord, OutOfRange::DropAggregate] {
        let page = page(vec![aggregate(&[("out", "a"), ("in", "b")])], None, true, rule);
        assert_eq!(values(&batch_under(page, Distribution::ByKey)), ["a", "b"]);
    }
}

#[test]
fn records_that_the_position_covers_are_skipped() {
    let data = vec![b"a".to_vec(), aggregate(&[("in", "b"), ("in", "c")]), b"d".to_vec()];
    for (from, expected) in [
        (Position::Within("2".into(), 0), &["c", "d"][..]),
        (Position::After("2".into()), &["d"]),
        (Position::After("3".into()), &[]),
    ] {
        let batch = page(data.clone(), Some(from), true, OutOfRange::Keep).next_batch();
        assert_eq!(values(&batch), expected);
        assert_eq!(batch.position.is_some(), !expected.is_empty());
    }
}

#[test]
fn sub_records_keep_their_inner_key_original_index_and_arrival_time() {
    let data = vec![aggregate(&[("in", "a"), ("out", "b"), ("in", "c")])];
    let batch = batch_under(page(data, None, true, OutOfRange::DropRecord), Distribution::ByKey);
    let [_, record] = batch.records.try_into().unwrap();
    assert_eq!(record.key, Some("in".into()));
    assert_eq!(record.origin, Origin::new("1".into(), Some(2)));
    assert_eq!(record.timestamp, Some(1_769_846_400_123));
}

#[test]
fn a_position_within_an_aggregate_yields_the_rest_even_if_deaggregation_was_turned_off() {
    for deaggregate in [true, false] {
        let data = vec![aggregate(&[("in", "a"), ("in", "b"), ("in", "c")]), b"d".to_vec()];
        let batch =
            page(data, Some(Position::Within("1".into(), 0)), deaggregate, OutOfRange::Keep)
                .next_batch();
        assert_eq!(values(&batch), ["b", "c", "d"]);
    }
}

#[test]
fn without_deaggregation_an_aggregate_is_delivered_as_it_is() {
    let data = aggregate(&[("out", "a")]);
    let batch = page(vec![data.clone()], None, false, OutOfRange::DropAggregate).next_batch();
    assert_eq!(batch.records[0].value, Some(data.into()));
    assert_eq!(batch.records[0].key, Some("outer".into()));
}

/// Checks that each batch's position is that of its last record, and returns the batches' records.
fn batches(mut page: Page) -> Vec<Vec<Record>> {
    let mut batches = Vec::new();
    while !page.is_finished() {
        let batch = page.next_batch();
        let expected = match batch.records.last() {
            Some(last) if !page.is_finished() => position_after(&last.origin),
            _ => Position::After("1".into()),
        };
        assert_eq!(batch.position, Some(expected));
        batches.push(batch.records);
    }
    batches
}

#[test]
fn an_aggregate_of_tiny_records_is_handed_on_in_batches_no_larger_than_itself() {
    let data = aggregate(&vec![("in", ""); 25_000]);
    let size = data.len();
    let batches = batches(page(vec![data], None, true, OutOfRange::Keep));
    assert!(batches.iter().all(|batch| batch.capacity() * size_of::<Record>() <= size));
    assert!(batches.concat().iter().map(|record| record.origin.part.unwrap()).eq(0..25_000));
}

#[test]
fn a_long_key_that_many_records_share_does_not_make_a_huge_batch() {
    let key = "k".repeat(500_000);
    let batches =
        batches(page(vec![aggregate(&vec![(&key, ""); 1_000])], None, true, OutOfRange::Keep));
    assert!(batches.iter().all(|batch| batch.iter().map(Record::size).sum::<usize>() < 11 << 20));
    assert_eq!(batches.concat().len(), 1_000);
}
