//! The producers, and reshards.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use shardgate_kinesis_fake::{Stream, aggregate};

use crate::Traffic;

/// Each of these brings 100 plain records, and about four for the pipeline with state.
const TICK: Duration = Duration::from_millis(20);

pub fn put(Traffic { kinesis, plain, batches, letters, .. }: &Traffic, is_over: &AtomicBool) {
    let mut retries = VecDeque::new();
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
            let mut values =
                [(); 3].map(|()| batches.any_key()).map(|key| (key, batches.next(key))).to_vec();
            retries.push_back((Instant::now(), values[0].clone()));
            // Late enough to follow a commit or a reshard, and well within the `ttl` of `dedupe`.
            while let Some((at, retry)) =
                retries.pop_front_if(|(at, _)| at.elapsed().as_secs() >= 5)
            {
                values.extend((at.elapsed().as_secs() < 10).then_some(retry));
            }
            if fastrand::u8(..4) == 0 {
                let key = letters.any_key();
                values.push((key, format!("!{}", letters.next(key))));
            }
            for (key, value) in values {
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
