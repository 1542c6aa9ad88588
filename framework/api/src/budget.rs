//! A limit on bytes in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};

/// Semaphores count in `u32`, which bytes would overflow.
const UNIT: usize = 1024;

/// A number of bytes that many users share, served first come, first served.
#[derive(Clone, Debug)]
pub struct Budget {
    free: Arc<Semaphore>,
    total: u32,
    /// How many shares of it exist.
    shares: Arc<AtomicU32>,
    share: Option<Arc<Share>>,
}

#[derive(Debug)]
struct Share {
    count: Arc<AtomicU32>,
    held: AtomicU32,
    freed: Notify,
    line: Mutex<()>,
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
        }
    }

    /// A part of this budget. While there are others, it may hold no more than remains free, so
    /// users who never give back leave room for the rest. An empty part admits any one reservation,
    /// which then counts as at most half of the whole.
    pub fn share(&self) -> Self {
        self.shares.fetch_add(1, SeqCst);
        let (count, (held, freed, line)) = (Arc::clone(&self.shares), Default::default());
        Self { share: Some(Arc::new(Share { count, held, freed, line })), ..self.clone() }
    }

    /// Waits until `bytes` are free. A request for more than the whole budget waits for all of it,
    /// so nothing is too large. Cancel safe.
    ///
    /// Never call this while you hold a reservation of the same budget: two who do can deadlock.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        let most = if self.shares.load(SeqCst) > 1 { self.total / 2 } else { self.total };
        let units = bytes.div_ceil(UNIT).min(most as usize) as u32;
        let mut _first_in_line = None;
        if let Some(share) = &self.share {
            _first_in_line = Some(share.line.lock().await);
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
        }
    }
}

/// A part of a [`Budget`], given back on drop.
#[derive(Debug)]
pub struct Reservation {
    permit: OwnedSemaphorePermit,
    share: Option<Arc<Share>>,
}

impl Reservation {
    /// Gives back what exceeds `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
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
