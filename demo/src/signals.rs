//! Turns Ctrl-C into an error at the next step, so that the demo deletes what it has created.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::signal::unix::{SignalKind, signal};

static HAS_SIGNAL: AtomicBool = AtomicBool::new(false);

/// Must be called inside a runtime.
pub(crate) fn catch() -> Result<()> {
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let mut signals = signal(kind)?;
        tokio::spawn(async move {
            signals.recv().await;
            HAS_SIGNAL.store(true, Ordering::Relaxed);
        });
    }
    Ok(())
}

/// Sleeps, and then fails if a signal has come.
pub(crate) fn pause(duration: Duration) -> Result<()> {
    std::thread::sleep(duration);
    ensure!(!HAS_SIGNAL.load(Ordering::Relaxed), "interrupted");
    Ok(())
}
