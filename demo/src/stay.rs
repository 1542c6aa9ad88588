//! Implements `--stay`: keeps writing orders and resharding, so that the status page shows
//! activity.

use std::time::Duration;

use anyhow::Result;
use shardgate_kinesis_fake::{FakeKinesis, Stream};

use crate::orders::Orders;
use crate::signals;
use crate::stream::DemoStream;
use crate::worker::Worker;

const TICK: Duration = Duration::from_millis(200);
const ORDERS_PER_TICK: usize = 40;
const TICKS_PER_RESHARD: u32 = 75;
const MAX_OPEN: usize = 6;

/// The mock broker keeps only 5 MB of a partition, and the fake keeps every record.
const LONGEST: Duration = Duration::from_mins(20);

pub(crate) fn run(kinesis: &FakeKinesis, worker: &mut Worker) -> Result<()> {
    worker.restart()?;
    println!("\nThe status page is at http://{}/ui", worker.address()?);
    println!(
        "Orders keep coming, and every 15 s the stream is resharded. Ctrl-C ends it, and so do 20 minutes."
    );
    for tick in (1..).take_while(|tick| TICK * *tick < LONGEST && signals::pause(TICK).is_ok()) {
        worker.check_alive()?;
        kinesis.put(Orders::default().next_entries(ORDERS_PER_TICK))?;
        if tick % TICKS_PER_RESHARD == 0 {
            kinesis.stream(reshard);
        }
    }
    Ok(())
}

/// Splits the widest open shard. Once there are enough shards, merges two instead.
fn reshard(stream: &mut Stream) {
    let mut open: Vec<_> =
        (0..stream.shards.len()).filter(|index| !stream.shards[*index].is_closed()).collect();
    open.sort_by_key(|index| *stream.shards[*index].range.start());
    let width =
        |index: &usize| stream.shards[*index].range.end() - stream.shards[*index].range.start();
    match open.iter().copied().max_by_key(width) {
        Some(widest) if open.len() < MAX_OPEN => drop(stream.split(widest)),
        _ => {
            let lower = fastrand::usize(..open.len() - 1);
            stream.merge(open[lower], open[lower + 1]);
        }
    }
}
