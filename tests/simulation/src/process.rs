//! One life of a worker or of an operator's command. Faults strike it before and after each call.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardgate_api::{Error, Result};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::scenario::{chance, one_of};
use crate::world::{State, World};

pub struct Process {
    pub name: String,
    pub world: Arc<World>,
    pub death: CancellationToken,
    /// Of the pages that are still in its memory.
    pub page_bytes: AtomicUsize,
    /// How many of its commits are under way.
    pub commits: AtomicUsize,
    thaws_at: Mutex<Instant>,
}

impl Process {
    pub fn new(name: String, world: &Arc<World>) -> Arc<Self> {
        let (death, page_bytes, commits) = Default::default();
        Arc::new(Self {
            name,
            world: Arc::clone(world),
            death,
            page_bytes,
            commits,
            thaws_at: Mutex::new(Instant::now()),
        })
    }

    pub fn crash(&self, state: &mut State) {
        state.report.note("crash", &self.name);
        self.death.cancel();
    }

    /// Its timers go on, so this is also a cut in the network.
    pub fn freeze(&self, state: &mut State) {
        let length =
            Duration::from_millis(fastrand::u64(..one_of(&[500, 500, 5000, 5000, 40_000, 80_000])));
        state.report.note("freeze", format_args!("{} for {length:?}", self.name));
        *self.thaws_at.lock().unwrap() = Instant::now() + length;
    }

    pub fn is_silent(&self) -> bool {
        self.death.is_cancelled() || *self.thaws_at.lock().unwrap() > Instant::now()
    }

    /// Returns when it can act. Cancel safe.
    pub async fn awake(&self) {
        while self.is_silent() {
            if self.death.is_cancelled() {
                std::future::pending::<()>().await;
            }
            let thaws_at = *self.thaws_at.lock().unwrap();
            sleep_until(thaws_at).await;
        }
    }

    /// Whether a fault with this chance strikes now.
    pub fn suffers(&self, share: f64) -> bool {
        share > 0.0 && chance(share) && !self.world.lock().is_calm
    }

    async fn travel(&self, loss: &'static str) -> Result<()> {
        let scenario = &self.world.scenario;
        self.awake().await;
        if self.suffers(scenario.crashes) {
            self.crash(&mut self.world.lock());
        } else if self.suffers(scenario.freezes) {
            self.freeze(&mut self.world.lock());
        }
        match fastrand::u64(..if self.suffers(scenario.delays) { 1500 } else { 4 }) {
            0 | 1 => tokio::task::yield_now().await,
            millis => sleep(Duration::from_millis(millis)).await,
        }
        self.awake().await;
        if self.suffers(scenario.errors) {
            self.world.lock().report.note(loss, &self.name);
            return Err(Error::retry(loss));
        }
        Ok(())
    }

    /// Asks a server to do `effect`.
    pub async fn call<T>(
        &self,
        name: &'static str,
        effect: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<T> {
        self.travel("a request is lost").await?;
        let answer = {
            let mut state = self.world.lock();
            state.report.note(name, &self.name);
            effect(&mut state)
        };
        self.travel("a reply is lost").await.and(answer)
    }
}

/// Counts while it lives.
pub struct Counted<F: Fn(&Process) -> &AtomicUsize>(Arc<Process>, usize, F);

impl<F: Fn(&Process) -> &AtomicUsize> Counted<F> {
    pub fn new(process: &Arc<Process>, amount: usize, counter: F) -> Self {
        counter(process).fetch_add(amount, SeqCst);
        Self(Arc::clone(process), amount, counter)
    }
}

impl<F: Fn(&Process) -> &AtomicUsize> Drop for Counted<F> {
    fn drop(&mut self) {
        self.2(&self.0).fetch_sub(self.1, SeqCst);
    }
}
