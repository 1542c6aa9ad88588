//! Decides when to suspend some partitions so that others are not starved. This module does no I/O.
//!
//! A consumer has one queue for all partitions, and a partition with a backlog fills that queue.
//! The same partition can also fill every fetch response, because librdkafka requests partitions in
//! the same order whenever the queue was full.
//!
//! So a partition that has records but receives none gets a priority window. During the window, the
//! other lagging partitions are suspended, which also drops their messages from the queue.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::metadata::TopicPartition;

/// A partition that lags by at most this many offsets is "quiet", and gets a window at once.
const QUIET_LAG: i64 = 1000;

/// A partition with a larger backlog gets a window after waiting this long.
const BACKLOG_WAIT: Duration = Duration::from_secs(1);

/// How many partitions with a backlog share one window.
const BACKLOGS_PER_WINDOW: usize = 4;

const MAX_WINDOW: Duration = Duration::from_millis(500);

/// After this time, a window ends as soon as the queue is empty.
const MIN_EMPTY_WINDOW: Duration = Duration::from_millis(100);

/// A partition can lag and have nothing to read, for example during an open transaction. If it
/// receives nothing during its window, it waits this long for the next window.
const PAUSE_AFTER_EMPTY_WINDOW: Duration = Duration::from_secs(2);

/// How far a partition has been read, and where it ends.
pub(super) struct PartitionProgress {
    pub topic_partition: TopicPartition,
    pub next: i64,
    pub end: i64,
}

#[derive(Default)]
pub(super) struct Fairness {
    /// The partitions that lagged at the last review, with their next offset and the start of their
    /// wait.
    waiting: BTreeMap<TopicPartition, (i64, Instant)>,
    /// The partitions that received nothing during their own window, with their next offset at that
    /// time. librdkafka may be skipping a long aborted transaction there, which it does silently. A
    /// suspension would restart the skip, so such a partition is not suspended until it has
    /// advanced.
    may_be_skipping: BTreeMap<TopicPartition, i64>,
    last_window_was_quiet: bool,
}

pub(super) struct PriorityWindow {
    pub suspended: Vec<TopicPartition>,
    /// The partitions that have priority, with their next offset at the start of the window.
    favoured: Vec<(TopicPartition, i64)>,
    is_quiet: bool,
    began: Instant,
}

impl Fairness {
    /// Returns a new window if some partitions have waited since the last review while others were
    /// read.
    pub(super) fn review(
        &mut self,
        progress: Vec<PartitionProgress>,
        now: Instant,
    ) -> Option<PriorityWindow> {
        let before = std::mem::take(&mut self.waiting);
        let (mut quiet, mut backlogs, mut is_any_served) = (Vec::new(), Vec::new(), false);
        for PartitionProgress { topic_partition, next, end } in progress {
            if next >= end {
                continue;
            }
            let mut since = now;
            match before.get(&topic_partition) {
                Some(&(earlier, _)) if earlier != next => is_any_served = true,
                Some(&(_, earlier)) => since = earlier,
                None => {}
            }
            if end - next <= QUIET_LAG && since < now {
                quiet.push((since, topic_partition.clone(), next));
            } else if since + BACKLOG_WAIT <= now {
                backlogs.push((since, topic_partition.clone(), next));
            }
            self.waiting.insert(topic_partition, (next, since));
        }
        self.may_be_skipping.retain(|topic_partition, stuck| {
            self.waiting.get(topic_partition).is_some_and(|(next, _)| next == stuck)
        });
        if !is_any_served || quiet.is_empty() && backlogs.is_empty() {
            return None;
        }

        // Quiet partitions and backlogs alternate, so that neither kind can starve the other.
        let is_quiet = backlogs.is_empty() || !quiet.is_empty() && !self.last_window_was_quiet;
        self.last_window_was_quiet = is_quiet;
        backlogs.sort();
        backlogs.truncate(BACKLOGS_PER_WINDOW);
        let chosen = if is_quiet { quiet } else { backlogs };
        let favoured: BTreeMap<_, _> =
            chosen.into_iter().map(|(_, topic_partition, next)| (topic_partition, next)).collect();
        let others = self.waiting.keys().filter(|topic_partition| {
            !favoured.contains_key(topic_partition)
                && !self.may_be_skipping.contains_key(topic_partition)
        });
        let suspended = others.cloned().collect();
        Some(PriorityWindow {
            suspended,
            favoured: favoured.into_iter().collect(),
            is_quiet,
            began: now,
        })
    }

    /// Whether `window` is over. `next` returns the next offset of a partition that is still being
    /// read.
    pub(super) fn ends(
        &mut self,
        window: &PriorityWindow,
        is_queue_empty: bool,
        next: impl Fn(&TopicPartition) -> Option<i64>,
        now: Instant,
    ) -> bool {
        let age = now - window.began;
        let unserved = window
            .favoured
            .iter()
            .filter(|(topic_partition, first)| next(topic_partition) == Some(*first));
        let is_empty = is_queue_empty && age >= MIN_EMPTY_WINDOW;
        if !is_empty && age < MAX_WINDOW {
            return window.is_quiet && unserved.count() == 0;
        }
        for (topic_partition, first) in unserved {
            self.may_be_skipping.insert(topic_partition.clone(), *first);
            if is_empty {
                self.waiting
                    .insert(topic_partition.clone(), (*first, now + PAUSE_AFTER_EMPTY_WINDOW));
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

    /// Each pair is a partition's next offset and its end offset.
    fn review(
        fairness: &mut Fairness,
        offsets: &[(i64, i64)],
        now: Instant,
    ) -> Option<PriorityWindow> {
        let progress = |(number, &(next, end))| PartitionProgress {
            topic_partition: ("t".into(), number),
            next,
            end,
        };
        fairness.review((0..).zip(offsets).map(progress).collect(), now)
    }

    fn suspended(window: &PriorityWindow) -> Vec<i32> {
        window.suspended.iter().map(|topic_partition| topic_partition.1).collect()
    }

    #[test]
    fn backlogs_step_aside_until_a_quiet_partition_has_received_its_record() {
        let (mut fairness, now) = (Fairness::default(), Instant::now());
        assert!(review(&mut fairness, &[(0, FAR), (0, FAR), (7, 8), (3, 3)], now).is_none());
        let now = now + STEP;
        let window = review(&mut fairness, &[(50, FAR), (0, FAR), (7, 8), (3, 3)], now).unwrap();
        assert_eq!(suspended(&window), [0, 1]);
        assert!(!fairness.ends(&window, true, |_| Some(7), now));
        assert!(fairness.ends(&window, false, |_| Some(8), now));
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
        let (mut fairness, start, mut windows) = (Fairness::default(), Instant::now(), 0);
        for step in 0..40 {
            let now = start + STEP * step;
            if let Some(window) = review(&mut fairness, &[(step.into(), FAR), (7, 8)], now) {
                assert!(fairness.ends(&window, true, |_| Some(7), now + STEP));
                windows += 1;
            }
        }
        assert_eq!(windows, 2);
    }

    #[test]
    fn a_partition_that_may_be_skipping_aborted_records_is_not_suspended_until_it_has_moved() {
        let (mut fairness, start) = (Fairness::default(), Instant::now());
        review(&mut fairness, &[(0, FAR), (5, FAR)], start);
        let now = start + BACKLOG_WAIT;
        let own_window = review(&mut fairness, &[(1, FAR), (5, FAR)], now).unwrap();
        assert!(fairness.ends(&own_window, true, |_| Some(5), now + STEP));

        review(&mut fairness, &[(2, FAR), (5, FAR), (7, 8)], now + STEP * 2);
        let window = review(&mut fairness, &[(3, FAR), (5, FAR), (7, 8)], now + STEP * 3).unwrap();
        assert_eq!(suspended(&window), [0]);
        let window =
            review(&mut fairness, &[(4, FAR), (900, FAR), (7, 8)], now + STEP * 4).unwrap();
        assert_eq!(suspended(&window), [0, 1]);
    }

    #[test]
    fn every_backlog_is_read_although_the_consumer_prefers_the_first() {
        let (mut fairness, start) = (Fairness::default(), Instant::now());
        let mut offsets = [(0, FAR); 10];
        for step in 0..30 {
            let window = review(&mut fairness, &offsets, start + STEP * step);
            let suspended = window.as_ref().map(suspended).unwrap_or_default();
            let first = (0..10).find(|number| !suspended.contains(number)).unwrap();
            offsets[first as usize].0 += 1;
        }
        assert!(offsets.iter().all(|(next, _)| *next > 0), "{offsets:?}");
    }
}
