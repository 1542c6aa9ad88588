//! A memory budget: a limit on bytes that many readers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};

/// Bytes per semaphore permit. A semaphore counts in `u32`, which a count of bytes would overflow.
const UNIT: usize = 1024;

/// A memory limit that many users share. Reservations are granted in the order of their requests,
/// once they fit their [window](Self::with_window).
#[derive(Clone, Debug)]
pub struct Budget {
    free: Arc<Semaphore>,
    total: u32,
    /// The number of live [shares](Self::share) of this budget.
    shares: Arc<AtomicU32>,
    share: Option<Arc<Share>>,
    window: Option<Window>,
}

#[derive(Clone, Debug)]
struct Window {
    free: Arc<Semaphore>,
    total: u32,
}

#[derive(Debug)]
struct Share {
    count: Arc<AtomicU32>,
    held: AtomicU32,
    freed: Notify,
    queue: Mutex<()>,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.count.fetch_sub(1, SeqCst);
    }
}

impl Budget {
    /// A budget of `bytes`.
    pub fn new(bytes: usize) -> Self {
        let total = (bytes / UNIT).clamp(1, u32::MAX as usize >> 3);
        Self {
            free: Arc::new(Semaphore::new(total)),
            total: total as u32,
            shares: Arc::default(),
            share: None,
            window: None,
        }
    }

    /// Returns a share of this budget.
    ///
    /// While other shares exist, a share may hold no more bytes than remain free. A user that never
    /// releases its reservations therefore leaves room for the others. An empty share admits any
    /// single reservation, which then counts as at most half of the whole budget.
    pub fn share(&self) -> Self {
        self.shares.fetch_add(1, SeqCst);
        let share = Share {
            count: Arc::clone(&self.shares),
            held: AtomicU32::new(0),
            freed: Notify::new(),
            queue: Mutex::new(()),
        };
        Self { share: Some(Arc::new(share)), ..self.clone() }
    }

    /// Returns this budget with a window: a lower limit on what the result and its clones reserve.
    ///
    /// A fast reader fills whatever room it gets, although a short queue keeps its sink just as
    /// busy. A reservation counts as at most half of the window, so any two fit. The new window
    /// replaces any that this budget has.
    pub fn with_window(&self, bytes: usize) -> Self {
        let total = (bytes / UNIT).clamp(2, u32::MAX as usize >> 3);
        let window = Window { free: Arc::new(Semaphore::new(total)), total: total as u32 };
        Self { window: Some(window), ..self.clone() }
    }

    /// Waits until `bytes` are free, and reserves them. A request for more than the whole budget
    /// waits for the whole budget, so no request is too large. Cancel safe.
    ///
    /// Never call this while you hold a reservation from the same budget. Two callers that do so
    /// can deadlock.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        let mut in_window = None;
        if let Some(Window { free, total }) = &self.window {
            let units = bytes.div_ceil(UNIT).min(*total as usize / 2) as u32;
            in_window = Arc::clone(free).acquire_many_owned(units).await.ok();
        }
        let max_units = if self.shares.load(SeqCst) > 1 { self.total / 2 } else { self.total };
        let units = bytes.div_ceil(UNIT).min(max_units as usize) as u32;
        let mut _first_in_line = None;
        if let Some(share) = &self.share {
            _first_in_line = Some(share.queue.lock().await);
            let left = || self.free.available_permits() as u32;
            let is_over = |held| held > 0 && self.shares.load(SeqCst) > 1 && held + units > left();
            while is_over(share.held.load(SeqCst)) {
                share.freed.notified().await;
            }
        }
        let permit = Arc::clone(&self.free).acquire_many_owned(units).await;
        if let Some(share) = &self.share {
            share.held.fetch_add(units, SeqCst);
        }
        Reservation {
            permit: permit.expect("the semaphore is never closed"),
            share: self.share.clone(),
            in_window,
        }
    }
}

/// Bytes reserved from a [`Budget`]. They are released on drop.
#[derive(Debug)]
pub struct Reservation {
    permit: OwnedSemaphorePermit,
    share: Option<Arc<Share>>,
    in_window: Option<OwnedSemaphorePermit>,
}

impl Reservation {
    /// Stops counting this reservation against the budget's [window](Budget::with_window). Call this
    /// when the data is slow to arrive, so that other readers can fetch in the meantime.
    pub fn leave_window(&mut self) {
        self.in_window = None;
    }

    /// Releases the part of the reservation that exceeds `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        if let Some(permit) = &mut self.in_window {
            drop(permit.split(permit.num_permits().saturating_sub(bytes.div_ceil(UNIT))));
        }
        let excess = self.permit.num_permits().saturating_sub(bytes.div_ceil(UNIT));
        drop(self.permit.split(excess));
        if let Some(share) = &self.share {
            share.held.fetch_sub(excess as u32, SeqCst);
            share.freed.notify_one();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use super::*;

    fn try_reserve(budget: &Budget, kibibytes: usize) -> Option<Reservation> {
        match pin!(budget.reserve(kibibytes << 10)).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(reservation) => Some(reservation),
            Poll::Pending => None,
        }
    }

    #[test]
    fn a_window_limits_only_its_own_users_and_what_has_left_it_still_counts_in_the_budget() {
        let whole = Budget::new(100 << 10);
        let window = whole.with_window(20 << 10);
        let [mut large, mut small] = [60, 10].map(|size| try_reserve(&window, size).unwrap());
        assert!(try_reserve(&window, 1).is_none() && try_reserve(&whole, 30).is_some());
        small.shrink_to(9 << 10);
        assert!(try_reserve(&window, 1).is_some() && try_reserve(&window, 2).is_none());
        large.leave_window();
        assert!(try_reserve(&window, 31).is_some() && try_reserve(&window, 32).is_none());
    }
}
