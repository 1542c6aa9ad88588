//! What comes from streams and stores.

use serde_json::{Value, json};
use shardgate_api::json::Json;
use shardgate_api::{Bytes, Context, Record};
use shardgate_connector_kinesis::properties::unpacked;
use shardgate_kinesis_fake::{aggregate, seal};
use shardgate_runtime::{Step, TransformTest};

use crate::REGISTRY;

/// Without the magic number and the digest, which no change would leave valid.
pub fn some_aggregates() -> Vec<Vec<u8>> {
    let whole = aggregate(&[("a", "one"), ("b", ""), ("a", &"x".repeat(200))]);
    let with_hash_key = b"\x0a\x01k\x12\x0277\x1a\x07\x08\x00\x10\x00\x1a\x01x";
    vec![whole[4..whole.len() - 16].into(), with_hash_key.into()]
}

pub fn aggregates(input: &[u8]) -> bool {
    let parts: Vec<_> =
        input.split(|byte| *byte == 0).map(|part| (part.len().to_string(), part)).collect();
    let packed = parts.iter().map(|(key, data)| (key.clone().into(), Bytes::copy_from_slice(data)));
    assert_eq!(unpacked(&aggregate(&parts).into()), Some(packed.collect()));

    let Some(records) = unpacked(&seal(input).into()) else { return false };
    assert!(records.iter().map(|(_, data)| data.len() + 4).sum::<usize>() <= input.len());
    true
}

fn at_tab(input: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = input.splitn(2, |byte| *byte == b'\t');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// The input is a key, a tab and a value.
pub fn checkpoints(input: &[u8]) -> bool {
    let (key, value) = at_tab(input);
    shardgate_runtime::properties::entry(key, value)
}

/// It reads all that `serde_json` does, as the same value, and what it writes is JSON.
pub fn json(input: &[u8]) -> bool {
    let theirs = serde_json::from_slice::<Value>(input);
    let Ok(ours) = Json::parse(&Bytes::copy_from_slice(input)) else {
        assert!(theirs.is_err(), "only we refuse it");
        return false;
    };
    let written = ours.to_string();
    assert_eq!(Json::parse(&written.clone().into()).unwrap().to_string(), written);
    match theirs {
        Ok(theirs) => assert_eq!(serde_json::from_str::<Value>(&written).unwrap(), theirs),
        // We also take a byte order mark, half a surrogate pair, numbers of any size and one level more.
        Err(error) => assert!(
            input.starts_with(b"\xef\xbb\xbf")
                || ["surrogate", "hex escape", "out of range", "recursion"]
                    .iter()
                    .any(|cause| error.to_string().contains(cause)),
            "only we take it: {error}"
        ),
    }
    true
}

/// The values that come out, unless the record is rejected, in which case its letter is all.
fn transformed(section: &Value, value: &[u8]) -> Option<Vec<Bytes>> {
    let (kind, transform) = REGISTRY.build_transform(section, &Context::new("c", "p")).ok()?;
    let step =
        Step { kind, id: kind.into(), is_named: false, redacts: false, when: None, transform };
    let mut rehearsal =
        TransformTest::new([step].into(), Some("topic".into()), 1_769_846_400_000).unwrap();
    let mut record = Record::new(Some("{\"k\":1}".into()), Some(Bytes::copy_from_slice(value)));
    record.timestamp = Some(rehearsal.now());
    rehearsal.feed(record).and_then(|()| rehearsal.end()).expect("no record stops its task");
    if let [Err(letter)] = &rehearsal.outcomes[..] {
        assert_eq!(letter.record.value.as_deref(), Some(value));
        return None;
    }
    let value = |outcome: Result<Record, _>| outcome.expect("it is rejected whole").value;
    Some(rehearsal.outcomes.into_iter().map(|outcome| value(outcome).unwrap_or_default()).collect())
}

pub fn cloudwatch_logs(input: &[u8]) -> bool {
    let events = transformed(&json!({ "type": "cloudwatch_logs" }), input);
    let messages = transformed(&json!({ "type": "cloudwatch_logs", "value": "message" }), input);
    let (Some(events), Some(messages)) = (events, messages) else { return false };
    assert!(events.len() == messages.len() && events.iter().all(|event| json(event)));
    if let Ok(delivery) = serde_json::from_slice::<Value>(input)
        && delivery["messageType"] == "DATA_MESSAGE"
    {
        let sent = delivery["logEvents"].as_array().unwrap().iter();
        assert_eq!(
            messages,
            sent.map(|event| event["message"].as_str().unwrap()).collect::<Vec<_>>()
        );
    }
    true
}

pub fn dynamodb(input: &[u8]) -> bool {
    transformed(&json!({ "type": "dynamodb", "value": "item", "tombstones": true }), input);
    let Some(changes) = transformed(&json!({ "type": "dynamodb" }), input) else { return false };
    assert!(changes.len() == 1 && json(&changes[0]));
    true
}

/// The input is a transform's section as JSON, a tab and a value. This reaches jq and date formats.
pub fn transforms(input: &[u8]) -> bool {
    let (section, value) = at_tab(input);
    serde_json::from_slice(section).is_ok_and(|section| transformed(&section, value).is_some())
}
