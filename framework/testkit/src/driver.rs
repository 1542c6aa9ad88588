//! Runs a connector's async calls one at a time, so that the suites can be sequential code.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use shardgate_api::{ErrorKind, Result};
use tokio::runtime::{Builder, EnterGuard, Runtime};
use tokio::time::timeout;

use crate::failure::{Checked, fail, panicked};

/// The timeout for every wait. A connector that passes never reaches it.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 30 });

/// A call is cancelled once at each of its first await points, up to this many.
pub(crate) const CANCELLED_WAITS: usize = 4;

/// A call that waits this long for data is cancelled at that point.
const MAX_WAIT: Duration = Duration::from_millis(500);

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Driver(Option<Runtime>);

impl Driver {
    pub(crate) fn new() -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build();
        Self(Some(runtime.expect("the system gives a test two threads")))
    }

    fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("it is there until the drop")
    }

    /// Enters the Tokio runtime, which a connector may use while it is built or dropped.
    pub(crate) fn enter(&self) -> EnterGuard<'_> {
        self.runtime().enter()
    }

    /// `None` if `future` takes longer than `limit`.
    pub(crate) fn within<T>(&self, limit: Duration, future: impl Future<Output = T>) -> Option<T> {
        self.runtime().block_on(async { timeout(limit, future).await.ok() })
    }

    /// Runs a call that may fail, but must return.
    pub(crate) fn attempt<T>(&self, name: &str, call: impl Future<Output = T>) -> Checked<T> {
        match self.within(TIMEOUT, AssertUnwindSafe(call).catch_unwind()) {
            Some(Ok(done)) => Ok(done),
            Some(Err(panic)) => panicked(name, &*panic),
            None => fail(
                format!("`{name}` has not returned after {TIMEOUT:?}"),
                "The task is blocked meanwhile. Never wait for another instance, which may be \
                 frozen, or for a resource that a cancelled call should have released.",
            ),
        }
    }

    /// Runs a call that must succeed.
    pub(crate) fn call<T>(&self, name: &str, call: impl Future<Output = Result<T>>) -> Checked<T> {
        succeeded(name, self.attempt(name, call)?)
    }

    /// Runs a call that must succeed, and repeats it after `Error::retry` as the runtime does.
    pub(crate) fn call_with_retries<T, F>(
        &self,
        name: &str,
        mut call: impl FnMut() -> F,
    ) -> Checked<T>
    where
        F: Future<Output = Result<T>>,
    {
        let started = Instant::now();
        loop {
            match self.attempt(name, call())? {
                Err(error) if error.kind() == ErrorKind::Retry && started.elapsed() < TIMEOUT => {
                    std::thread::sleep(RETRY_PAUSE);
                }
                done => return succeeded(name, done),
            }
        }
    }

    /// Drops `call` when it is pending for the `waits`th time. Returns its result if it finishes
    /// earlier.
    pub(crate) fn cancel<T>(
        &self,
        name: &str,
        waits: usize,
        call: impl Future<Output = T>,
    ) -> Checked<Option<T>> {
        self.attempt(name, async {
            let (mut call, mut left) = (pin!(call), waits);
            let cut_short = poll_fn(|context| match call.as_mut().poll(context) {
                Poll::Ready(done) => Poll::Ready(Some(done)),
                Poll::Pending if left <= 1 => Poll::Ready(None),
                Poll::Pending => {
                    left -= 1;
                    Poll::Pending
                }
            });
            timeout(MAX_WAIT, cut_short).await.ok().flatten()
        })
    }
}

pub(crate) fn succeeded<T>(name: &str, result: Result<T>) -> Checked<T> {
    result.or_else(|error| {
        fail(
            format!("`{name}` failed: {error}"),
            "This call must succeed unless the server is down. A call can be repeated for work that \
             is done or half done, and can find what a crash or a cancelled call has left behind.",
        )
    })
}

/// Shuts down with a timeout, so that a thread that a faulty connector has blocked cannot delay the
/// report.
impl Drop for Driver {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|runtime| runtime.shutdown_timeout(TIMEOUT));
    }
}
