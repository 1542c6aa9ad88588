//! The `Scope` through which a transform reaches its state and timers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_api::{Clock, Error, Fetch, Payload, Record, Result, Scope, Timer, work};

use super::{Expansion, Now};
use crate::checkpoint::format::state::{MAX_KEY_BYTES, MAX_VALUE_BYTES, Slot};
use crate::state::split_state::State;
use crate::transform::output;

/// What a transform can reach during one call.
pub(super) struct CallScope<'a> {
    pub step: usize,
    pub is_stateful: bool,
    pub now: Now,
    pub read_at: Instant,
    pub source_name: Option<&'a Arc<str>>,
    pub wanted: &'a mut Option<(usize, Fetch)>,
    pub state: &'a mut State,
    pub expansion: &'a mut Expansion,
    pub emitted: Vec<Record<Payload>>,
}

impl Scope for CallScope<'_> {
    fn emit(&mut self, record: Record<Payload>) -> Result<()> {
        let mut bytes = size_of_val(&record) + output::metadata_memory(&record);
        for part in record.key.iter().chain(&record.value) {
            bytes += part.memory()?;
        }
        self.expansion.emitted += bytes;
        self.expansion.check(self.expansion.emitted)?;
        self.expansion.extra_steps += work::STEPS_PER_EMITTED_RECORD;
        self.emitted.push(record);
        Ok(())
    }

    fn timer(&self, clock: Clock, delay: Duration) -> Timer {
        // A delay of at least 1 ms keeps a timer that sets itself again from blocking the thread.
        let delay = delay.as_millis().max(1).try_into().unwrap_or(i64::MAX);
        Timer::new(clock, self.now.on(clock).saturating_add(delay))
    }

    fn get(&self, key: &str) -> Option<(&[u8], Option<Timer>)> {
        self.state.get(self.step, key).map(|slot| (slot.value, slot.timer))
    }

    fn put(&mut self, key: &str, value: &[u8], timer: Option<Timer>) -> Result<()> {
        if !self.is_stateful {
            return Err(Error::fail("it keeps state, but its `is_stateful` says that it does not"));
        }
        if key.len() > MAX_KEY_BYTES || value.len() > MAX_VALUE_BYTES {
            return Err(Error::reject("state takes keys of up to 1KiB and values of up to 512KiB"));
        }
        // After a merge of splits, this value must win over the sibling's older copy, whatever the
        // clocks say.
        let after =
            self.state.get(self.step, key).map_or(i64::MIN, |old| old.written.saturating_add(1));
        let written = self.now.on(Clock::Source).max(after);
        let slot = Slot { value, timer, written, cell: 0 };
        self.state.change(self.step, key, Some(slot));
        Ok(())
    }

    fn remove(&mut self, key: &str) {
        self.state.change(self.step, key, None);
    }

    fn wait_for(&mut self, fetch: Fetch) -> Error {
        *self.wanted = Some((self.step, fetch));
        Error::retry("it waits for something to be fetched")
    }

    fn read_at(&self) -> Instant {
        self.read_at
    }

    fn source_name(&self) -> Option<&Arc<str>> {
        self.source_name
    }
}
