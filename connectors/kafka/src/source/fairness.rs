//! Decides when some partitions must step aside for others. It does no I/O.
//!
//! A consumer has one queue for all partitions. A partition with a backlog fills that queue, and
//! can fill each response too, because librdkafka asks in the same order whenever the queue was full.
//! So a partition that has records but receives none gets a turn. During the turn the other
//! partitions that are behind are suspended, which also drops their messages from the queue.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::survey::Place;

/// A partition that is behind by no more offsets than this is quiet, and gets a turn at once.
const QUIET_LAG: i64 = 1000;

/// A partition with a backlog of its own gets a turn after waiting this long.
const BACKLOG_WAIT: Duration = Duration::from_secs(1);

/// How many partitions with a backlog share a turn.
const BACKLOGS_PER_TURN: usize = 4;

const LONGEST_TURN: Duration = Duration::from_millis(500);

/// A turn that is this old ends when the queue is empty.
const SHORTEST_EMPTY_TURN: Duration = Duration::from_millis(100);

/// A partition can be behind and have nothing to read, as during an open transaction. After a turn
/// in which it received nothing, it gets no other for this long.
const PAUSE_AFTER_EMPTY_TURN: Duration = Duration::from_secs(2);

/// How far a partition has been read, and where it ends.
pub(super) struct Standing {
    pub place: Place,
    pub next: i64,
    pub end: i64,
}

#[derive(Default)]
pub(super) struct Fairness {
    /// The partitions that were behind at the last review: their next offset, and since when they wait.
    waiting: BTreeMap<Place, (i64, Instant)>,
    /// The partitions that received nothing in a turn of their own, each with its next offset then.
    /// Such a partition may be skipping a long aborted transaction, which librdkafka does without a
    /// sign. It would begin again after each suspension, so it is not suspended until it has moved.
    may_be_skipping: BTreeMap<Place, i64>,
    last_turn_was_quiet: bool,
}

pub(super) struct Turn {
    pub suspended: Vec<Place>,
    /// The partitions whose turn it is, each with its next offset when the turn began.
    favoured: Vec<(Place, i64)>,
    is_quiet: bool,
    began: Instant,
}

impl Fairness {
    /// Returns a turn if some partitions have waited since the last review while others were read.
    pub(super) fn review(&mut self, standings: Vec<Standing>, now: Instant) -> Option<Turn> {
        let before = std::mem::take(&mut self.waiting);
        let (mut quiet, mut backlogs, mut is_any_served) = (Vec::new(), Vec::new(), false);
        for Standing { place, next, end } in standings {
            if next >= end {
                continue;
            }
            let mut since = now;
            match before.get(&place) {
                Some(&(earlier, _)) if earlier != next => is_any_served = true,
                Some(&(_, earlier)) => since = earlier,
                None => {}
            }
            if end - next <= QUIET_LAG && since < now {
                quiet.push((since, place.clone(), next));
            } else if since + BACKLOG_WAIT <= now {
                backlogs.push((since, place.clone(), next));
            }
            self.waiting.insert(place, (next, since));
        }
        self.may_be_skipping
            .retain(|place, stuck| self.waiting.get(place).is_some_and(|(next, _)| next == stuck));
        if !is_any_served || quiet.is_empty() && backlogs.is_empty() {
            return None;
        }

        // The two kinds alternate, so that neither can keep the other waiting.
        let is_quiet = backlogs.is_empty() || !quiet.is_empty() && !self.last_turn_was_quiet;
        self.last_turn_was_quiet = is_quiet;
        backlogs.sort();
        backlogs.truncate(BACKLOGS_PER_TURN);
        let chosen = if is_quiet { quiet } else { backlogs };
        let favoured: BTreeMap<_, _> =
            chosen.into_iter().map(|(_, place, next)| (place, next)).collect();
        let others = self.waiting.keys().filter(|place| {
            !favoured.contains_key(place) && !self.may_be_skipping.contains_key(place)
        });
        let suspended = others.cloned().collect();
        Some(Turn { suspended, favoured: favoured.into_iter().collect(), is_quiet, began: now })
    }

    /// Whether `turn` is over. `next` gives the next offset of a partition that is still read.
    pub(super) fn ends(
        &mut self,
        turn: &Turn,
        is_queue_empty: bool,
        next: impl Fn(&Place) -> Option<i64>,
        now: Instant,
    ) -> bool {
        let age = now - turn.began;
        let unserved = turn.favoured.iter().filter(|(place, first)| next(place) == Some(*first));
        let is_empty = is_queue_empty && age >= SHORTEST_EMPTY_TURN;
        if !is_empty && age < LONGEST_TURN {
            return turn.is_quiet && unserved.count() == 0;
        }
        for (place, first) in unserved {
            self.may_be_skipping.insert(place.clone(), *first);
            if is_empty {
                self.waiting.insert(place.clone(), (*first, now + PAUSE_AFTER_EMPTY_TURN));
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(100);
    const FAR: i64 = 1_000_000;

    /// Each offset pair is a partition's next offset and its end.
    fn review(fairness: &mut Fairness, offsets: &[(i64, i64)], now: Instant) -> Option<Turn> {
        let standing = |(number, &(next, end))| Standing { place: ("t".into(), number), next, end };
        fairness.review((0..).zip(offsets).map(standing).collect(), now)
    }

    fn suspended(turn: &Turn) -> Vec<i32> {
        turn.suspended.iter().map(|place| place.1).collect()
    }

    #[test]
    fn backlogs_step_aside_until_a_quiet_partition_has_received_its_record() {
        let (mut fairness, now) = (Fairness::default(), Instant::now());
        assert!(review(&mut fairness, &[(0, FAR), (0, FAR), (7, 8), (3, 3)], now).is_none());
        let now = now + STEP;
        let turn = review(&mut fairness, &[(50, FAR), (0, FAR), (7, 8), (3, 3)], now).unwrap();
        assert_eq!(suspended(&turn), [0, 1]);
        assert!(!fairness.ends(&turn, true, |_| Some(7), now));
        assert!(fairness.ends(&turn, false, |_| Some(8), now));
    }

    #[test]
    fn nothing_is_suspended_while_all_partitions_advance_or_none_does() {
        let (mut fairness, start) = (Fairness::default(), Instant::now());
        for step in 0..40 {
            let next = i64::from(step.min(20));
            let offsets = [(next, FAR), (next, next + 1)];
            assert!(review(&mut fairness, &offsets, start + STEP * step).is_none());
        }
    }

    #[test]
    fn a_partition_with_an_open_transaction_does_not_keep_interrupting_a_backlog() {
        let (mut fairness, start, mut turns) = (Fairness::default(), Instant::now(), 0);
        for step in 0..40 {
            let now = start + STEP * step;
            if let Some(turn) = review(&mut fairness, &[(step.into(), FAR), (7, 8)], now) {
                assert!(fairness.ends(&turn, true, |_| Some(7), now + STEP));
                turns += 1;
            }
        }
        assert_eq!(turns, 2);
    }

    #[test]
    fn a_partition_that_may_be_skipping_aborted_records_is_not_suspended_until_it_has_moved() {
        let (mut fairness, start) = (Fairness::default(), Instant::now());
        review(&mut fairness, &[(0, FAR), (5, FAR)], start);
        let now = start + BACKLOG_WAIT;
        let own_turn = review(&mut fairness, &[(1, FAR), (5, FAR)], now).unwrap();
        assert!(fairness.ends(&own_turn, true, |_| Some(5), now + STEP));

        review(&mut fairness, &[(2, FAR), (5, FAR), (7, 8)], now + STEP * 2);
        let turn = review(&mut fairness, &[(3, FAR), (5, FAR), (7, 8)], now + STEP * 3).unwrap();
        assert_eq!(suspended(&turn), [0]);
        let turn = review(&mut fairness, &[(4, FAR), (900, FAR), (7, 8)], now + STEP * 4).unwrap();
        assert_eq!(suspended(&turn), [0, 1]);
    }

    #[test]
    fn every_backlog_is_read_although_the_consumer_prefers_the_first() {
        let (mut fairness, start) = (Fairness::default(), Instant::now());
        let mut offsets = [(0, FAR); 10];
        for step in 0..30 {
            let turn = review(&mut fairness, &offsets, start + STEP * step);
            let suspended = turn.as_ref().map(suspended).unwrap_or_default();
            let first = (0..10).find(|number| !suspended.contains(number)).unwrap();
            offsets[first as usize].0 += 1;
        }
        assert!(offsets.iter().all(|(next, _)| *next > 0), "{offsets:?}");
    }
}
