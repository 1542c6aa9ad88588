//! Runs transforms off the I/O threads, and shares the cores among a worker's pipelines.
//!
//! A pipeline may always use its share: the cores divided by the pipelines that are running
//! transforms, and at least one. It never waits for another pipeline's slow record to get that
//! share, because the operating system preempts threads. Beyond its share it may use idle cores.
//!
//! Timing affects only when a record is processed, never its result.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tracing::Span;

/// A turn that takes this much CPU time and ends with a rejected record counts as wasted.
const WASTEFUL_TURN: Duration = Duration::from_millis(100);

/// When other pipelines are running, a pipeline's wasted turns may use the cores' time divided by this.
const WASTE_DIVISOR: u32 = 8;

#[derive(Debug)]
struct Pool {
    cores: usize,
    load: Mutex<Load>,
    released: Notify,
}

#[derive(Debug, Default)]
struct Load {
    pipelines: usize,
    busy_pipelines: usize,
    busy_threads: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One pipeline's access to the worker's cores.
#[derive(Debug)]
pub(crate) struct Cores {
    pool: Arc<Pool>,
    /// Whether it was made by [`Cores::share`], and so counts in `Load::pipelines`.
    is_share: bool,
    /// Changed only while `Pool::load` is locked.
    busy_threads: AtomicUsize,
    paused_until: Mutex<Option<Instant>>,
}

impl Cores {
    pub(crate) fn new(cores: usize) -> Arc<Self> {
        Self::of(Arc::new(Pool { cores, load: Mutex::default(), released: Notify::new() }), false)
    }

    /// Adds a pipeline that uses the same cores.
    pub(crate) fn share(&self) -> Arc<Self> {
        lock(&self.pool.load).pipelines += 1;
        Self::of(Arc::clone(&self.pool), true)
    }

    fn of(pool: Arc<Pool>, is_share: bool) -> Arc<Self> {
        let (busy_threads, paused_until) = (AtomicUsize::new(0), Mutex::new(None));
        Arc::new(Self { pool, is_share, busy_threads, paused_until })
    }

    /// Runs `turn` on another thread. `turn` returns its result, and whether it ended with a rejection.
    ///
    /// If the future is dropped, a turn that has begun runs to its end and nobody waits for it.
    /// A runtime with a single thread, such as the simulation's, runs the turn in place, which
    /// keeps it deterministic.
    pub(crate) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        turn: impl FnOnce() -> (T, bool) + Send + 'static,
    ) -> T {
        if Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread {
            return turn().0;
        }
        let (permit, span) = (self.acquire().await, Span::current());
        let thread = tokio::task::spawn_blocking(move || {
            let (began, cpu_before) = (Instant::now(), thread_cpu_time());
            let (result, has_rejected) = span.in_scope(turn);
            if has_rejected {
                permit.0.note_rejection(began, thread_cpu_time().saturating_sub(cpu_before));
            }
            drop(permit);
            result
        });
        match thread.await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(result) => result,
            Err(Ok(panic)) => resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this future too.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    async fn acquire(self: &Arc<Self>) -> Permit {
        loop {
            while let Some(end) = self.end_of_pause() {
                sleep_until(end).await;
            }
            let released = self.pool.released.notified();
            if let Some(permit) = self.try_acquire() {
                return permit;
            }
            released.await;
        }
    }

    fn try_acquire(self: &Arc<Self>) -> Option<Permit> {
        let mut load = lock(&self.pool.load);
        let own = self.busy_threads.load(Ordering::Relaxed);
        let is_within_share = own == 0 || own < self.pool.cores / load.busy_pipelines;
        if !is_within_share && load.busy_threads >= self.pool.cores {
            return None;
        }
        self.busy_threads.store(own + 1, Ordering::Relaxed);
        load.busy_pipelines += usize::from(own == 0);
        load.busy_threads += 1;
        Some(Permit(Arc::clone(self)))
    }

    fn end_of_pause(&self) -> Option<Instant> {
        lock(&self.paused_until).filter(|end| *end > Instant::now())
    }

    /// Pauses the pipeline after a wasted turn, unless it has the worker to itself.
    fn note_rejection(&self, began: Instant, cpu_time: Duration) {
        if cpu_time < WASTEFUL_TURN || lock(&self.pool.load).pipelines < 2 {
            return;
        }
        let period = (cpu_time * WASTE_DIVISOR).div_f64(self.pool.cores as f64);
        let mut paused_until = lock(&self.paused_until);
        *paused_until = Some(paused_until.map_or(began, |end| end.max(began)) + period);
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        lock(&self.pool.load).pipelines -= usize::from(self.is_share);
    }
}

/// A permit to use one thread.
struct Permit(Arc<Cores>);

impl Drop for Permit {
    fn drop(&mut self) {
        let mut load = lock(&self.0.pool.load);
        let was_last = self.0.busy_threads.fetch_sub(1, Ordering::Relaxed) == 1;
        load.busy_pipelines -= usize::from(was_last);
        load.busy_threads -= 1;
        drop(load);
        self.0.pool.released.notify_waiters();
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(cores: &Arc<Cores>) -> Vec<Permit> {
        std::iter::from_fn(|| cores.try_acquire()).collect()
    }

    #[test]
    fn a_pipeline_gets_its_share_at_once_and_more_only_from_idle_cores() {
        let worker = Cores::new(8);
        let (first, second) = (worker.share(), worker.share());
        let mut held_by_first = take_all(&first);
        let held_by_second = take_all(&second);
        assert_eq!((held_by_first.len(), held_by_second.len()), (8, 4));

        held_by_first.truncate(3);
        assert_eq!(take_all(&first).len(), 1);
        drop(held_by_second);
        assert_eq!(take_all(&first).len(), 5);
    }

    #[test]
    fn every_pipeline_gets_a_thread_when_there_are_more_pipelines_than_cores() {
        let worker = Cores::new(1);
        let held = [(); 3].map(|()| take_all(&worker.share()));
        assert_eq!(held.map(|permits| permits.len()), [1, 1, 1]);
    }

    #[test]
    fn only_slow_rejections_beside_another_pipeline_cause_a_pause() {
        let (worker, began, second) = (Cores::new(2), Instant::now(), Duration::from_secs(1));
        let pipeline = worker.share();
        drop(worker.share());
        pipeline.note_rejection(began, second);
        let other = worker.share();
        pipeline.note_rejection(began, WASTEFUL_TURN / 2);
        assert_eq!(*lock(&pipeline.paused_until), None);

        pipeline.note_rejection(began, second);
        pipeline.note_rejection(began, second);
        assert_eq!(*lock(&pipeline.paused_until), Some(began + 8 * second));
        assert_eq!(*lock(&other.paused_until), None);
    }
}
