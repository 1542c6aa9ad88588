use aws_sdk_kinesis::operation::get_records::GetRecordsOutput;
use fastrand::Rng;

use super::*;
use crate::client::stream::tests::{offline_client, parse_with_sdk};

/// A JSON string in which random characters are escaped.
fn string(text: &str, random: &mut Rng) -> String {
    let rarity = random.choice([2, 50, u32::MAX]).unwrap();
    let escape = |c: char| match c {
        '/' if random.bool() && rarity == 2 => "\\/".to_owned(),
        _ if c < ' ' || "\"\\".contains(c) || random.u32(..rarity) == 0 => {
            c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
        }
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// A JSON object with `fields` and an unknown field, in random order. Fields after the first
/// `required` may be null or absent.
fn object(fields: Vec<(&str, String)>, required: usize, random: &mut Rng) -> String {
    let mut written = Vec::new();
    let unknown = ("Later", r#"{"Data":["\"",1.5,null]}"#.to_owned());
    for (index, (name, value)) in fields.into_iter().chain([unknown]).enumerate() {
        let gap = random.choice(["", "", " ", "\r\n\t"]).unwrap();
        match random.u8(..8) {
            0 if index >= required => {}
            1 if index >= required => written.push(format!("\"{name}\":null")),
            _ => written.push(format!("{gap}\"{name}\"{gap}:{gap}{value}{gap}")),
        }
    }
    random.shuffle(&mut written);
    format!("{{{}}}", written.join(","))
}

fn record(random: &mut Rng) -> String {
    let longest = if random.u8(..50) == 0 { 2 * SHARED_BUFFER_BYTES } else { 200 };
    let mut data = vec![0; random.usize(..longest)];
    random.fill(&mut data);
    let number: String = (0..random.u8(1..=129)).map(|_| random.digit(10)).collect();
    let key: String = (0..random.u8(..9))
        .flat_map(|_| random.choice(['a', '"', '\\', '\n', 'é', '😀']))
        .collect();
    let millis = random.i64(0..4_000_000_000_000);
    let arrival = match random.u8(..3) {
        0 => format!("{}.{:03}", millis / 1000, millis % 1000),
        1 => format!("{:E}", millis as f64 / 1000.0),
        _ => (millis / 1000).to_string(),
    };
    let fields = vec![
        ("SequenceNumber", string(&number, random)),
        ("Data", string(&BASE64.encode_to_string(data), random)),
        ("PartitionKey", string(&key, random)),
        ("ApproximateArrivalTimestamp", arrival),
        ("EncryptionType", string("KMS", random)),
    ];
    object(fields, 1, random)
}

fn page(random: &mut Rng) -> String {
    let records: Vec<_> = (0..random.u8(..12)).map(|_| record(random)).collect();
    let children = random.choice(["[]", r#"[{"ShardId":"a","ParentShards":["b"]}]"#]).unwrap();
    let fields = vec![
        ("Records", format!("[{}]", records.join(","))),
        ("NextShardIterator", string("AAA/+=", random)),
        ("MillisBehindLatest", random.u32(..).to_string()),
        ("ChildShards", children.to_owned()),
    ];
    object(fields, 0, random)
}

fn from_sdk(output: GetRecordsOutput) -> RecordsResponse {
    let entry = |record: aws_sdk_kinesis::types::Record| KinesisRecord {
        sequence_number: record.sequence_number.into(),
        key: record.partition_key.unwrap_or_default().into(),
        data: record.data.into_inner().into(),
        arrival: (record.approximate_arrival_timestamp)
            .map(|time| ((time.as_nanos() + 500_000) / 1_000_000) as i64),
    };
    RecordsResponse {
        has_children: !output.child_shards().is_empty(),
        records: output.records.into_iter().map(entry).collect(),
        millis_behind_latest: output.millis_behind_latest,
        next_shard_iterator: output.next_shard_iterator,
        continuation_sequence_number: None,
    }
}

#[tokio::test]
async fn any_page_is_decoded_as_the_sdk_decodes_it() {
    let client = offline_client();
    for seed in 0..500 {
        let page = page(&mut Rng::with_seed(seed));
        let theirs =
            parse_with_sdk(&client, http::Response::new(page.clone().into())).await.unwrap();
        assert_eq!(RecordsResponse::decode(page.as_bytes()), Ok(from_sdk(theirs)), "seed {seed}");
    }
}

#[test]
fn a_page_that_is_cut_anywhere_is_refused() {
    let page = br#"{"Records":[{"SequenceNumber":"1","Data":"YQ=="}],"NextShardIterator":"a"}"#;
    assert!(RecordsResponse::decode(page).is_ok());
    assert!((0..page.len()).all(|length| RecordsResponse::decode(&page[..length]).is_err()));
}

#[test]
fn a_damaged_record_is_refused_and_not_quoted() {
    for record in [r#"{"SequenceNumber":"1","Data":"hunter2"}"#, r#"{"Data":""}"#, r#""hunter2""#] {
        let error =
            RecordsResponse::decode(format!(r#"{{"Records":[{record}]}}"#).as_bytes()).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
}
