//! The hold buffer: bundles on their way from the lanes to the writer, under a byte budget.
//!
//! G4: lanes fill it whatever the writer is doing, and a bundle carries its own position.
//! G7: a bundle counts from before it enters until the sink has let go of its records.

use metrics::Gauge;
use shardgate_api::{Budget, Header, Record, Reservation, SplitId};
use tokio::sync::mpsc;

use crate::cycle::Progress;

/// A worker's `memory_limit`, shared by all of its pipelines.
///
/// Fetching and holding have half each. A lane waits for the second while it has a part of the
/// first, and the writer needs neither, so waiting always ends.
#[derive(Clone, Debug)]
pub struct Memory {
    pub(crate) fetch: Budget,
    hold: Budget,
}

impl Memory {
    /// A limit of `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self { fetch: Budget::new(bytes / 2), hold: Budget::new(bytes / 2) }
    }
}

/// One batch of one split, with what it does to the split's checkpoint.
pub(crate) struct Bundle {
    pub split: SplitId,
    pub records: Vec<Record>,
    pub progress: Progress,
}

/// A bundle's share of the budget.
pub(crate) struct Held {
    pub bytes: usize,
    gauge: Gauge,
    _reservation: Reservation,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.gauge.decrement(self.bytes as f64);
    }
}

/// The lanes' end of the buffer.
#[derive(Clone)]
pub(crate) struct Inlet {
    queue: mpsc::UnboundedSender<(Bundle, Held)>,
    budget: Budget,
    gauge: Gauge,
}

/// The writer's end of the buffer.
pub(crate) type Outlet = mpsc::UnboundedReceiver<(Bundle, Held)>;

pub(crate) fn buffer(memory: &Memory, gauge: Gauge) -> (Inlet, Outlet) {
    let (queue, outlet) = mpsc::unbounded_channel();
    (Inlet { queue, budget: memory.hold.clone(), gauge }, outlet)
}

impl Inlet {
    /// Waits for room, then adds the bundle. Its records keep at least `retained` bytes alive.
    pub(crate) async fn push(&self, bundle: Bundle, retained: usize) {
        let payload = bundle.records.iter().map(Record::size).sum::<usize>().max(retained);
        let headers: usize = bundle.records.iter().map(|record| record.headers.capacity()).sum();
        let bytes = payload
            + headers * size_of::<Header>()
            + bundle.records.capacity() * size_of::<Record>()
            + size_of::<Bundle>();
        let reservation = self.budget.reserve(bytes).await;
        self.gauge.increment(bytes as f64);
        let held = Held { bytes, gauge: self.gauge.clone(), _reservation: reservation };
        // Without a writer the task is recovering, and will read this bundle again.
        let _ = self.queue.send((bundle, held));
    }
}
