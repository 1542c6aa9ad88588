//! The hold buffer: bundles on their way from the lanes to the writer, under a byte budget.
//!
//! G4: lanes fill it whatever the writer is doing, and a bundle carries its own position.
//! G7: a bundle counts from before it enters until the sink has let go of its records.

use std::sync::Arc;

use metrics::Gauge;
use shardgate_api::{Budget, Entry, Reservation, SplitId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::cores::Cores;
use crate::cycle::Progress;
use crate::output::Output;
use crate::state::Change;

/// About the most that a turn of the transforms takes: one record parsed, and its output.
pub(crate) const TURN_BYTES: usize = 64 << 20;

/// Entries that are stored by themselves go in bundles of about this size.
const ENTRIES_BYTES: usize = 1 << 20;

/// A worker's `memory_limit` and cores, shared by all of its pipelines.
///
/// Fetching and holding have half each. A lane waits for the second while it has a part of the
/// first, and the writer needs neither, so waiting always ends.
#[derive(Clone, Debug)]
pub struct Memory {
    pub(crate) fetch: Budget,
    pub(crate) cores: Arc<Cores>,
    hold: Budget,
    turns: Arc<Semaphore>,
    pub(crate) most_turns: usize,
}

impl Memory {
    /// A limit of `bytes`.
    pub fn new(bytes: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let most_turns = (bytes / TURN_BYTES).clamp(1, cores);
        let turns = Arc::new(Semaphore::new(most_turns));
        let (fetch, hold) = (Budget::new(bytes / 2), Budget::new(bytes / 2));
        Self { fetch, hold, cores: Cores::new(cores), turns, most_turns }
    }

    /// One pipeline's part, so that one whose sink takes nothing leaves the others theirs.
    pub fn share(&self) -> Self {
        let turns = Arc::new(Semaphore::new(self.most_turns));
        let (fetch, hold) = (self.fetch.share(), self.hold.share());
        Self { fetch, hold, cores: self.cores.share(), turns, most_turns: self.most_turns }
    }

    /// The right to run transforms, to be kept until their output is in the buffer. Nobody knows
    /// the size of that beforehand, so what bounds it is how few lanes have a turn.
    pub(crate) async fn turn(&self) -> OwnedSemaphorePermit {
        Arc::clone(&self.turns).acquire_owned().await.expect("the semaphore is never closed")
    }
}

/// A run of one split's output, with what it does to the split's checkpoint and state.
pub(crate) struct Bundle {
    pub split: SplitId,
    pub output: Output,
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
    /// Adds bundles that only change `entries` of the split's state.
    pub(crate) async fn store(&self, split: &SplitId, entries: impl Iterator<Item = Entry>) {
        let mut entries = entries.peekable();
        while entries.peek().is_some() {
            let (mut changes, mut bytes) = (Vec::new(), 0);
            while let Some(entry) = entries.next_if(|_| bytes < ENTRIES_BYTES) {
                let change = Change { entry, is_new: false };
                bytes += change.memory();
                changes.push(change);
            }
            self.report(split, Progress { changes, ..Progress::default() }).await;
        }
    }

    /// Adds a bundle without output.
    pub(crate) async fn report(&self, split: &SplitId, progress: Progress) {
        self.push(Bundle { split: split.clone(), output: Output::default(), progress }).await;
    }

    /// Waits for room, then adds the bundle.
    pub(crate) async fn push(&self, bundle: Bundle) {
        let changes: usize = bundle.progress.changes.iter().map(Change::memory).sum();
        let bytes = bundle.output.memory() + changes + size_of::<Bundle>();
        let reservation = self.budget.reserve(bytes).await;
        self.gauge.increment(bytes as f64);
        let held = Held { bytes, gauge: self.gauge.clone(), _reservation: reservation };
        // Without a writer the task is recovering, and will read this bundle again.
        let _ = self.queue.send((bundle, held));
    }
}
