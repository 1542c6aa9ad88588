//! Makes a connector's calls one at a time, so that the suites read as plain sequences.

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

/// How long anything may take. A connector that passes never waits this out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 30 });

/// A call is cancelled at each of its first so many waits.
pub(crate) const CANCELLED_WAITS: usize = 4;

/// A call that waits this long for data is cancelled there.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Driver(Option<Runtime>);

impl Driver {
    pub(crate) fn new() -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build();
        Self(Some(runtime.expect("the system gives a test two threads")))
    }

    fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("it is there until the drop")
    }

    /// A connector may use Tokio as it is built or dropped.
    pub(crate) fn enter(&self) -> EnterGuard<'_> {
        self.runtime().enter()
    }

    /// `None` if `future` takes longer than `limit`.
    pub(crate) fn within<T>(&self, limit: Duration, future: impl Future<Output = T>) -> Option<T> {
        self.runtime().block_on(async { timeout(limit, future).await.ok() })
    }

    /// Runs a call that may fail, but must end.
    pub(crate) fn attempt<T>(&self, name: &str, call: impl Future<Output = T>) -> Checked<T> {
        match self.within(PATIENCE, AssertUnwindSafe(call).catch_unwind()) {
            Some(Ok(done)) => Ok(done),
            Some(Err(panic)) => panicked(name, &*panic),
            None => fail(
                format!("`{name}` has not returned after {PATIENCE:?}"),
                "The task stands still meanwhile. Never wait for another instance, which may be \
                 frozen, nor for something that a cancelled call was to give back.",
            ),
        }
    }

    /// Runs a call that must succeed.
    pub(crate) fn call<T>(&self, name: &str, call: impl Future<Output = Result<T>>) -> Checked<T> {
        succeeded(name, self.attempt(name, call)?)
    }

    /// The same for one that the runtime repeats after `Error::retry`.
    pub(crate) fn insist<T, F>(&self, name: &str, mut call: impl FnMut() -> F) -> Checked<T>
    where
        F: Future<Output = Result<T>>,
    {
        let started = Instant::now();
        loop {
            match self.attempt(name, call())? {
                Err(error) if error.kind() == ErrorKind::Retry && started.elapsed() < PATIENCE => {
                    std::thread::sleep(PAUSE);
                }
                done => return succeeded(name, done),
            }
        }
    }

    /// Drops `call` where it waits for the `waits`th time. Returns its result if it ends before.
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
            timeout(LONGEST_WAIT, cut_short).await.ok().flatten()
        })
    }
}

pub(crate) fn succeeded<T>(name: &str, result: Result<T>) -> Checked<T> {
    result.or_else(|error| {
        fail(
            format!("`{name}` failed: {error}"),
            "Unless its server is down, it must succeed here. A call can come again for work that \
             is done or half done, and can find what a crash or a cancelled call has left.",
        )
    })
}

/// A thread that a faulty connector has blocked must not hold up the report.
impl Drop for Driver {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|runtime| runtime.shutdown_timeout(PATIENCE));
    }
}
