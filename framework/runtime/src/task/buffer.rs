//! The buffer between the split readers and the writer. A memory budget limits its size.
//!
//! G4: readers keep filling it during a commit, and each bundle carries its own position. G7: a bundle
//! counts against the budget from before it enters until the sink has acknowledged its records.

use std::sync::Arc;

use metrics::Gauge;
use shardgate_api::{Budget, Entry, Reservation, SplitId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::protocol::pending_checkpoint::Progress;
use crate::state::split_state::Change;
use crate::transform::output::Output;
use crate::transform::scheduler::Cores;

/// The approximate peak memory of one turn of the transforms: one parsed record and its output.
pub(crate) const TURN_BYTES: usize = 64 << 20;

/// The size of each task's two windows: for pages that wait to become bundles, and for bundles that wait
/// for the sink. That is enough to fill the next flush while the sink acknowledges the last.
const WINDOW_BYTES: usize = 2 * FLUSH_BYTES;

/// The task flushes once it has written this much, which frees that part of the buffer.
pub(crate) const FLUSH_BYTES: usize = 8 << 20;

/// State entries without records are sent in bundles of about this size.
const ENTRIES_BYTES: usize = 1 << 20;

/// A worker's `memory_limit` and cores, shared by all of its pipelines.
///
/// Half of the limit is for fetching, and half is for this buffer. A reader may wait for the buffer
/// while it holds fetch memory. The writer needs neither, so there is no deadlock.
#[derive(Clone, Debug)]
pub struct Memory {
    pub(crate) fetch: Budget,
    pub(crate) cores: Arc<Cores>,
    hold: Budget,
    turns: Arc<Semaphore>,
    pub(crate) max_turns: usize,
}

impl Memory {
    /// A limit of `bytes`.
    pub fn new(bytes: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let max_turns = (bytes / TURN_BYTES).clamp(1, cores);
        let turns = Arc::new(Semaphore::new(max_turns));
        let (fetch, hold) = (Budget::new(bytes / 2), Budget::new(bytes / 2));
        Self { fetch, hold, cores: Cores::new(cores), turns, max_turns }
    }

    /// One pipeline's share of the memory. A pipeline whose sink is blocked cannot use up the memory of
    /// the others.
    pub fn share(&self) -> Self {
        let turns = Arc::new(Semaphore::new(self.max_turns));
        let (fetch, hold) = (self.fetch.share(), self.hold.share());
        Self { fetch, hold, cores: self.cores.share(), turns, max_turns: self.max_turns }
    }

    /// The budget that the split readers of one task fetch with.
    pub(crate) fn fetch_for_task(&self) -> Budget {
        self.fetch.with_window(WINDOW_BYTES)
    }

    /// A permit to run transforms, which the reader keeps until their output is in the buffer. The size
    /// of that output is not known in advance, so the small number of permits is what limits it.
    pub(crate) async fn turn(&self) -> OwnedSemaphorePermit {
        Arc::clone(&self.turns).acquire_owned().await.expect("the semaphore is never closed")
    }
}

/// Consecutive output of one split, with the changes that it makes to the split's checkpoint and state.
pub(crate) struct Bundle {
    pub split: SplitId,
    pub output: Output,
    pub progress: Progress,
}

/// A bundle's share of its task's window.
pub(crate) struct Room(Reservation);

/// A bundle's share of the budget.
pub(crate) struct Held {
    pub bytes: usize,
    gauge: Gauge,
    _reservation: Reservation,
    _room: Room,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.gauge.decrement(self.bytes as f64);
    }
}

/// The readers' end of the buffer.
#[derive(Clone)]
pub(crate) struct BufferSender {
    queue: mpsc::UnboundedSender<(Bundle, Held)>,
    budget: Budget,
    window: Budget,
    gauge: Gauge,
}

/// The writer's end of the buffer.
pub(crate) type BufferReceiver = mpsc::UnboundedReceiver<(Bundle, Held)>;

pub(crate) fn channel(memory: &Memory, gauge: Gauge) -> (BufferSender, BufferReceiver) {
    let (queue, buffered) = mpsc::unbounded_channel();
    let window = Budget::new(WINDOW_BYTES);
    (BufferSender { queue, budget: memory.hold.clone(), window, gauge }, buffered)
}

impl BufferSender {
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
        self.push(Bundle { split: split.clone(), output: Output::default(), progress }, None).await;
    }

    /// Waits until the window has room for a bundle of `bytes`. A large bundle counts as only one flush,
    /// so that it never waits for records that are not yet due to be flushed.
    pub(crate) async fn room(&self, bytes: usize) -> Room {
        Room(self.window.reserve(bytes.min(FLUSH_BYTES)).await)
    }

    /// Waits for memory, and for room in the window unless the caller has some. Then adds the bundle.
    pub(crate) async fn push(&self, bundle: Bundle, room: Option<Room>) {
        let changes: usize = bundle.progress.changes.iter().map(Change::memory).sum();
        let bytes = bundle.output.memory() + changes + size_of::<Bundle>();
        let mut room = match room {
            Some(room) => room,
            None => self.room(bytes).await,
        };
        room.0.shrink_to(bytes);
        let reservation = self.budget.reserve(bytes).await;
        self.gauge.increment(bytes as f64);
        let held =
            Held { bytes, gauge: self.gauge.clone(), _reservation: reservation, _room: room };
        // If the writer is gone, the task is recovering and will read these records again.
        let _ = self.queue.send((bundle, held));
    }
}
