//! Gives a client a thread only while the client is busy, so that idle pipelines cost no threads.
//!
//! A call to librdkafka can hang for ever, so it must not run on a thread that other clients need.

use std::time::Duration;

use shardgate_api::{Error, Result};
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;
use tracing::Span;

use crate::client::Detached;
use crate::client::errors::thread_spawn_error;

/// A thread ends when its client has been idle for this long. The first thread waits longer, because
/// most clients are used briefly and then dropped.
pub(crate) const FIRST_LINGER: Duration = Duration::from_secs(30);
const LINGER: Duration = Duration::from_secs(1);

/// A client without a thread is served this often, which renews its token and empties its log.
const IDLE_SERVICE_INTERVAL: Duration = Duration::from_secs(5);

/// Runs `work` on a new thread named `name`. If the caller is gone by then, that thread drops the
/// result.
pub(crate) async fn on_new_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Detached<T>> {
    let ((finished, outcome), span) = (oneshot::channel(), Span::current());
    // `work` may own a client, and is dropped here if no thread can be started.
    let work = Detached::new(work);
    let run = move || {
        let result = span.in_scope(work.into_inner());
        let _ = finished.send(Detached::new(result)).map_err(Detached::into_inner);
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map_err(thread_spawn_error)?;
    outcome.await.map_err(|_| Error::retry(format!("the thread {name} has crashed")))
}

/// Waits until an idle client needs a thread again. Returns how long that thread should linger.
pub(crate) async fn until_needed(wake: &Notify) -> Duration {
    timeout(IDLE_SERVICE_INTERVAL, wake.notified()).await.map_or(Duration::ZERO, |()| LINGER)
}
