//! A limit on bytes in memory.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Semaphores count in `u32`, which bytes would overflow.
const UNIT: usize = 1024;

/// A number of bytes that many users share, served first come, first served.
#[derive(Clone, Debug)]
pub struct Budget {
    free: Arc<Semaphore>,
    total: u32,
}

impl Budget {
    /// A budget of `bytes`.
    pub fn new(bytes: usize) -> Self {
        let total = (bytes / UNIT).clamp(1, u32::MAX as usize >> 3);
        Self { free: Arc::new(Semaphore::new(total)), total: total as u32 }
    }

    /// Waits until `bytes` are free. A request for more than the whole budget waits for all of it,
    /// so nothing is too large. Cancel safe.
    ///
    /// Never call this while you hold a reservation of the same budget: two who do can deadlock.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        let units = bytes.div_ceil(UNIT).min(self.total as usize) as u32;
        let permit = Arc::clone(&self.free).acquire_many_owned(units).await;
        Reservation(permit.expect("the semaphore is never closed"))
    }
}

/// A part of a [`Budget`], given back on drop.
#[derive(Debug)]
pub struct Reservation(OwnedSemaphorePermit);

impl Reservation {
    /// Gives back what exceeds `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        let excess = self.0.num_permits().saturating_sub(bytes.div_ceil(UNIT));
        drop(self.0.split(excess));
    }
}
