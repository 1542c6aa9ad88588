//! Splits the work of a chain into turns. A turn does no I/O, so it can run on any thread.

use std::collections::VecDeque;
use std::time::Duration;

use shardgate_api::{Error, Fetch, Origin, Record};
use tokio::time::Instant;

use super::{Chain, MAX_WAITS, waited_too_often};
use crate::state::split_state::TimerEntry;

/// A turn ends once its bundle is this large, or it has had the thread for this long.
pub(crate) const BUNDLE_BYTES: usize = 1 << 20;
const TURN_TIME: Duration = Duration::from_millis(20);

enum Kind {
    Feed(VecDeque<Record>),
    FireTimers,
    Drain(Option<TimerEntry>),
}

pub(crate) struct Job {
    kind: Kind,
    /// How often the next record, and the next timer or drained entry, have waited for a fetch.
    record_waits: usize,
    timer_waits: usize,
}

/// What one turn has done. Its output is pending in the chain.
#[derive(Default)]
pub(crate) struct Report {
    pub records_fed: usize,
    pub last_fed: Option<Origin>,
    /// Whether the last record that was fed gave nothing but dead letters.
    pub has_rejected_last: bool,
}

/// Why a turn has ended.
pub(crate) enum TurnEnd {
    Finished,
    /// The pending output must be sent to the buffer before the job continues.
    BundleIsDue,
    /// The job can continue after this fetch.
    Needs(Fetch),
    RecordFailed(Origin, Error),
    TimerFailed(Error),
}

impl Job {
    /// Feeds each record, after the timers that are due before it.
    pub(crate) fn feed(records: Vec<Record>) -> Self {
        Self::of(Kind::Feed(records.into()))
    }

    pub(crate) fn fire_timers() -> Self {
        Self::of(Kind::FireTimers)
    }

    /// Lets the transforms emit what they hold back.
    pub(crate) fn drain() -> Self {
        Self::of(Kind::Drain(None))
    }

    fn of(kind: Kind) -> Self {
        Self { kind, record_waits: 0, timer_waits: 0 }
    }

    pub(crate) fn run_turn(&mut self, chain: &mut Chain) -> (Report, TurnEnd) {
        let (began, mut report) = (Instant::now(), Report::default());
        let mut has_time = true;
        while has_time && chain.pending_bytes() < BUNDLE_BYTES {
            if let Some(end) = self.advance(chain, &mut report) {
                return (report, end);
            }
            has_time = began.elapsed() < TURN_TIME;
        }
        (report, TurnEnd::BundleIsDue)
    }

    /// Handles one record, timer or entry. Returns `None` if the turn can go on.
    fn advance(&mut self, chain: &mut Chain, report: &mut Report) -> Option<TurnEnd> {
        let has_woken = match &mut self.kind {
            Kind::Feed(records) => {
                let Some(record) = records.front() else { return Some(TurnEnd::Finished) };
                chain.expect(record);
                chain.fire()
            }
            Kind::FireTimers => chain.fire(),
            Kind::Drain(cursor) => chain.drain(cursor),
        };
        match has_woken {
            Ok(true) => {
                self.timer_waits = 0;
                None
            }
            Ok(false) => self.feed_next(chain, report),
            Err(error) => Some(
                wait_or_fail(chain, &mut self.timer_waits, error)
                    .map_or_else(TurnEnd::TimerFailed, TurnEnd::Needs),
            ),
        }
    }

    fn feed_next(&mut self, chain: &mut Chain, report: &mut Report) -> Option<TurnEnd> {
        let Kind::Feed(records) = &mut self.kind else { return Some(TurnEnd::Finished) };
        let Some(record) = records.pop_front() else { return Some(TurnEnd::Finished) };
        let (delivered, rejected) = (chain.output.records.len(), chain.output.letters.len());
        if let Err(error) = chain.feed(record.clone()) {
            return Some(match wait_or_fail(chain, &mut self.record_waits, error) {
                Ok(fetch) => {
                    records.push_front(record);
                    TurnEnd::Needs(fetch)
                }
                Err(error) => TurnEnd::RecordFailed(record.origin, error),
            });
        }
        self.record_waits = 0;
        report.records_fed += 1;
        report.last_fed = Some(record.origin);
        report.has_rejected_last =
            chain.output.records.len() == delivered && chain.output.letters.len() > rejected;
        records.is_empty().then_some(TurnEnd::Finished)
    }
}

/// Returns the fetch that caused `error`, if there is one and the call may wait once more.
fn wait_or_fail(chain: &mut Chain, waits: &mut usize, error: Error) -> Result<Fetch, Error> {
    let fetch = chain.take_wanted().ok_or(error)?;
    *waits += 1;
    if *waits > MAX_WAITS { Err(waited_too_often()) } else { Ok(fetch) }
}
