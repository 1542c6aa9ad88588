//! A workload's records. Each is known by its number, which is also its key.

use std::io::Write;

use jiff::Timestamp;
use serde_json::{Value, json};
use shardgate_kinesis_fake::aggregate;
use shardgate_test_rig::Registry;

use crate::avro;
use crate::workload::{Change, KEY_BYTES, Workload};

/// How many different values there are.
const VALUES: usize = 251;

const TAIL_SECONDS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Cbor,
}

pub struct Data {
    pub workload: Workload,
    /// Kinesis records in each shard.
    pub entries: usize,
    /// With the schema of Avro values, in the subject `orders`.
    registry: Option<Registry>,
    first_arrival: i64,
    /// Each as it is put, and as it must come out.
    values: Vec<[Vec<u8>; 2]>,
    /// The Kinesis records' data, as it is and in base64. They repeat, unless they are aggregates.
    payloads: Vec<(Vec<u8>, String)>,
}

impl Data {
    pub fn new(workload: Workload, rounds: usize) -> Self {
        // At a steady rate, records go on for a while, so that the last round ends as it began.
        let tail = workload.rate().map_or(0, |rate| TAIL_SECONDS * rate);
        let entries = rounds * workload.entries_per_round() + tail;
        let mut random = fastrand::Rng::with_seed(1);
        let registry =
            matches!(workload.change, Change::ToAvro | Change::FromAvro).then(Registry::start);
        let schema = avro::schema("order", &order(&workload, &mut random.clone()));
        let id = registry.as_ref().map_or(0, |registry| registry.register("orders", &schema));
        let values = (0..VALUES).map(|_| value(&workload, id, &mut random)).collect();
        let first_arrival = Timestamp::now().as_millisecond() - 600_000;
        let mut data =
            Self { workload, entries, registry, first_arrival, values, payloads: Vec::new() };
        let count = if workload.packed > 1 { entries * workload.shards } else { VALUES };
        let payloads = (0..count).map(|place| data.payload(place));
        data.payloads = payloads
            .map(|payload| (payload.clone(), base64_simd::STANDARD.encode_to_string(payload)))
            .collect();
        data
    }

    /// The worker's transforms.
    pub fn transforms(&self) -> Value {
        let url = self.registry.as_ref().map(|registry| &registry.url);
        match self.workload.change {
            Change::None => json!([]),
            Change::Mask => json!([{ "type": "mask_field", "fields": "status" }]),
            Change::ToAvro => json!([{ "type": "encode", "registry": url, "subject": "orders" }]),
            Change::FromAvro => json!([{ "type": "decode", "registry": url }]),
        }
    }

    fn payload(&self, place: usize) -> Vec<u8> {
        let Workload { shards, packed, .. } = self.workload;
        if packed == 1 {
            return self.value(place).to_vec();
        }
        let numbers = (0..packed).map(|i| (place / shards * packed + i) * shards + place % shards);
        aggregate(&numbers.map(|number| (key(number), self.value(number))).collect::<Vec<_>>())
    }

    pub fn value(&self, number: usize) -> &[u8] {
        &self.values[number % VALUES][0]
    }

    pub fn expected(&self, number: usize) -> &[u8] {
        &self.values[number % VALUES][1]
    }

    pub fn timestamp(&self, number: usize) -> i64 {
        self.arrival(number / self.workload.shards / self.workload.packed)
    }

    fn arrival(&self, entry: usize) -> i64 {
        self.first_arrival + entry as i64 / 10
    }

    /// Appends a shard's Kinesis record, as a page has it.
    pub fn write(&self, shard: usize, entry: usize, format: Format, out: &mut Vec<u8>) {
        let place = entry * self.workload.shards + shard;
        let (raw, base64) = &self.payloads[place % self.payloads.len()];
        let (number, arrival, key) = (sequence_number(entry), self.arrival(entry), key(place));
        if format == Format::Json {
            let (seconds, millis) = (arrival / 1000, arrival % 1000);
            let time = format_args!(r#""ApproximateArrivalTimestamp":{seconds}.{millis:03}"#);
            let rest = format_args!(r#""PartitionKey":"{key}","SequenceNumber":"{number}""#);
            return write!(out, r#"{{{time},"Data":"{base64}",{rest}}}"#).unwrap();
        }
        out.extend(b"\xa4\x78\x1bApproximateArrivalTimestamp\xc1\x1b");
        out.extend(arrival.to_be_bytes());
        out.extend(b"\x64Data\x5a");
        out.extend((raw.len() as u32).to_be_bytes());
        out.extend(raw);
        out.extend(b"\x6cPartitionKey\x70");
        out.extend(key.as_bytes());
        out.extend(b"\x6eSequenceNumber\x78\x38");
        out.extend(number.as_bytes());
    }
}

pub fn key(number: usize) -> String {
    format!("{number:0KEY_BYTES$}")
}

/// 56 digits, as the service's have.
pub fn sequence_number(entry: usize) -> String {
    format!("49612345678901234567890123456789012345678901{entry:012}")
}

fn value(workload: &Workload, schema_id: u32, random: &mut fastrand::Rng) -> [Vec<u8>; 2] {
    let mut order = order(workload, random);
    let (json, avro) = (order.to_string().into_bytes(), avro::framed(schema_id, &order));
    order["status"] = "".into();
    match workload.change {
        Change::None if workload.value_bytes >= 1024 => [Vec::clone(&json), json],
        Change::None => {
            let text: Vec<_> =
                (0..workload.value_bytes).map(|_| random.alphanumeric() as u8).collect();
            [text.clone(), text]
        }
        Change::Mask => [json, order.to_string().into()],
        Change::ToAvro => [json, avro],
        Change::FromAvro => [avro, json],
    }
}

fn order(workload: &Workload, random: &mut fastrand::Rng) -> Value {
    let mut text = |length| (0..length).map(|_| random.alphanumeric()).collect::<String>();
    let item = |n: u32| json!({ "sku": text(12), "quantity": n, "price": 19.99, "gift": false });
    let items: Value = (1..=6).map(item).collect();
    let mut order = json!({
        "id": text(36), "status": "new", "created_at": "2026-01-31T08:00:00Z", "total": 119.94,
        "customer": { "id": 123_456, "name": text(16), "email": text(24), "tags": ["a", "b"] },
        "address": { "street": text(24), "city": text(10), "zip": "12345", "country": "NO" },
        "items": items, "note": "",
    });
    order["note"] = text(workload.value_bytes.saturating_sub(order.to_string().len())).into();
    order
}
