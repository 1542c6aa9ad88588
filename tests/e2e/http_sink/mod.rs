//! The `http` sink, behind a real nginx where that matters.

mod access;
mod bad_input;
mod faults;
mod requests;

use serde_json::{Value, json};
use shardgate_test_rig::{Rig, Webhook};

use crate::rig;

/// From a stream of `shards` shards to `url`, with frequent commits.
fn into_url(url: &str, shards: usize, keys: Value) -> Rig {
    let mut rig = rig(shards);
    rig.pipeline["sink"] = json!({ "type": "http", "url": url });
    rig.sink(keys);
    rig.pipeline["commit"] = json!({ "interval": "200ms" });
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    rig
}

/// Puts `count` objects, whose field `mark` is in the rig's ledger.
fn put_marks(rig: &mut Rig, count: usize) {
    for index in 0..count {
        let key = format!("key-{}", index % 20);
        let value = json!({ "mark": rig.ledger.next(&key) }).to_string();
        rig.kinesis.stream(|stream| stream.put(&key, value.into_bytes()));
    }
}

/// The lines of all accepted requests.
fn lines(server: &Webhook) -> Vec<Value> {
    let text: String = server.accepted().iter().map(|request| request.text()).collect();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
