//! The producers, and reshards.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use shardgate_kinesis_fake::{Stream, aggregate};

use crate::Traffic;

/// Each of these brings 100 plain records, and four for the pipeline with state.
const TICK: Duration = Duration::from_millis(20);

pub fn put(Traffic { kinesis, plain, batches, letters }: &Traffic, is_over: &AtomicBool) {
    while !is_over.load(Relaxed) {
        kinesis.stream_at(0, |stream| {
            for size in [1; 20].into_iter().chain([10; 8]) {
                let key = plain.any_key();
                let records: Vec<_> =
                    (0..size).map(|_| (key.to_string(), plain.next(key))).collect();
                let data =
                    if size == 1 { records[0].1.clone().into() } else { aggregate(&records) };
                stream.put(&records[0].0, data);
            }
        });
        kinesis.stream_at(1, |stream| {
            let keys = [(); 3].map(|()| batches.any_key());
            let [first, second, third] = keys.map(|key| (key, batches.next(key)));
            let last = match letters.any_key() {
                key if fastrand::u8(..4) == 0 => (key, format!("!{}", letters.next(key))),
                // A producer's retry.
                _ => first.clone(),
            };
            for (key, value) in [first, second, third, last] {
                stream.put(&key.to_string(), value.into_bytes());
            }
        });
        sleep(TICK);
    }
}

/// Splits or merges, and keeps from two to eight shards open.
pub fn reshard(stream: &mut Stream) {
    let mut open: Vec<_> =
        (0..stream.shards.len()).filter(|index| !stream.shards[*index].is_closed()).collect();
    open.sort_by_key(|index| *stream.shards[*index].range.start());
    stream.ends_with_empty_page = fastrand::bool();
    if open.len() < fastrand::usize(3..=8) {
        // By a key, so that wide shards are split more often.
        stream.split(stream.shard_for(&fastrand::u32(..).to_string()));
    } else {
        let lower = fastrand::usize(..open.len() - 1);
        stream.merge(open[lower], open[lower + 1]);
    }
}
