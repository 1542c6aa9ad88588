//! Tracks the replay state of each dead letter. A shelf is one partition, table section or file of dead
//! letters. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardgate_api::{Entry, Error, Result, StoredLetter};

use crate::checkpoint::format::{Bookmark, Stored};

/// A bookmark with this many runs still fits an entry of the store.
const MAX_RUNS: usize = 10_000;

/// What has become of a dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeadLetterState {
    /// The next replay tries it.
    Waiting,
    /// It went through the transforms, and the sink took all that came of it.
    Replayed,
    /// It was rejected again, and a newer dead letter holds it.
    RejectedAgain,
    /// A later record of its key had overtaken it, so it was not written.
    Superseded,
    /// An operator gave it up.
    Discarded,
    /// It no longer waits, but its exact state was not kept.
    Handled,
}

/// The bookmarks of all shelves, and how this replay has moved them.
pub(super) struct Bookmarks {
    stored: BTreeMap<String, Bookmark>,
    walks: BTreeMap<String, Walk>,
}

/// One shelf, up to the last dead letter that this replay has passed.
struct Walk {
    passed: Bookmark,
    last_state: DeadLetterState,
    has_news: bool,
}

impl Bookmarks {
    pub(super) fn new(stored: BTreeMap<String, Bookmark>) -> Self {
        Self { stored, walks: BTreeMap::new() }
    }

    /// The state that earlier replays have left the dead letter in.
    pub(super) fn state_of(&self, letter: &StoredLetter) -> DeadLetterState {
        let Some(bookmark) = self.stored.get(&letter.shelf).filter(|each| covers(each, letter))
        else {
            return DeadLetterState::Waiting;
        };
        let runs = &bookmark.undelivered;
        match runs.get(runs.partition_point(|(_, last, _)| *last < letter.number)) {
            Some((first, _, state)) if *first <= letter.number => *state,
            _ => DeadLetterState::Replayed,
        }
    }

    /// Notes the state of the shelf's next dead letter. It must be called for each dead letter, in order.
    pub(super) fn pass(&mut self, letter: &StoredLetter, state: DeadLetterState) {
        let has_news = state != self.state_of(letter);
        let StoredLetter { shelf, number, written, .. } = letter;
        let stored = self.stored.get(shelf);
        let newest = stored.map_or(*written, |stored| stored.written.max(*written));
        // Past its end, or on a shelf that was created again, the stored bookmark no longer counts.
        if stored.is_some_and(|stored| !covers(stored, letter)) {
            self.stored.remove(shelf);
        }
        let walk = self.walks.entry(shelf.clone()).or_insert_with(|| Walk {
            passed: Bookmark { number: *number, written: newest, undelivered: Vec::new() },
            last_state: DeadLetterState::Replayed,
            has_news: false,
        });
        match walk.passed.undelivered.last_mut() {
            _ if state == DeadLetterState::Replayed => {}
            Some((_, last, _)) if walk.last_state == state => *last = *number,
            _ => walk.passed.undelivered.push((*number, *number, state)),
        }
        walk.passed.number = *number;
        walk.passed.written = walk.passed.written.max(newest);
        walk.last_state = state;
        walk.has_news |= has_news;
    }

    /// The entries of the bookmarks that have changed since the last call.
    pub(super) fn take_changes(&mut self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for (shelf, walk) in &mut self.walks {
            if !std::mem::take(&mut walk.has_news) {
                continue;
            }
            let mut bookmark = walk.passed.clone();
            if let Some(stored) = self.stored.get(shelf) {
                let passed = bookmark.number;
                let ahead = stored.undelivered.iter().filter(|(_, last, _)| *last > passed);
                let ahead =
                    ahead.map(|(first, last, state)| (*first.max(&(passed + 1)), *last, *state));
                bookmark.undelivered.extend(ahead);
                bookmark.number = stored.number;
            }
            shorten(&mut bookmark.undelivered).map_err(|error| error.context(shelf))?;
            entries.push(Stored::Replay(shelf.clone(), bookmark).encode());
        }
        Ok(entries)
    }
}

fn covers(bookmark: &Bookmark, letter: &StoredLetter) -> bool {
    letter.number <= bookmark.number && letter.written <= bookmark.written
}

/// If there are too many runs, merges all that are not waiting.
fn shorten(runs: &mut Vec<(i64, i64, DeadLetterState)>) -> Result<()> {
    if runs.len() > MAX_RUNS {
        runs.dedup_by(|(_, last, state), (_, earlier_last, earlier_state)| {
            let merges = ![*state, *earlier_state].contains(&DeadLetterState::Waiting);
            if merges {
                (*earlier_last, *earlier_state) = (*last, DeadLetterState::Handled);
            }
            merges
        });
    }
    if runs.len() > MAX_RUNS {
        return Err(Error::fail(format!(
            "more than {MAX_RUNS} separate ranges of dead letters would stay waiting. First replay or \
             discard those that lie between the selected ones, or pass --discard-unusable"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shardgate_api::{Record, Timestamp};

    use super::DeadLetterState::*;
    use super::*;

    fn letter(number: i64, second: i64) -> StoredLetter {
        let written = Timestamp::from_second(second).unwrap();
        StoredLetter::new("shelf".into(), number, written, Record::new(None, None))
    }

    /// Passes the dead letters 0, 2, 4 and so on, and reads the result as the next replay would.
    fn replay(mut bookmarks: Bookmarks, second: i64, states: &[DeadLetterState]) -> Bookmarks {
        for (number, state) in (0..).step_by(2).zip(states) {
            bookmarks.pass(&letter(number, second), *state);
        }
        let [entry] = &bookmarks.take_changes().unwrap()[..] else {
            panic!("one shelf has changed")
        };
        match Stored::decode(&entry.key, entry.value.as_ref().unwrap()).unwrap() {
            Stored::Replay(shelf, bookmark) => Bookmarks::new([(shelf, bookmark)].into()),
            other => panic!("{other:?}"),
        }
    }

    fn states(bookmarks: &Bookmarks, second: i64, count: i64) -> Vec<DeadLetterState> {
        (0..count).map(|index| bookmarks.state_of(&letter(index * 2, second))).collect()
    }

    #[test]
    fn a_replay_that_stops_early_keeps_the_states_of_the_letters_ahead() {
        let first = [Waiting, Waiting, Waiting, Replayed, Superseded, Waiting];
        let bookmarks = replay(Bookmarks::new(BTreeMap::new()), 1, &first);
        assert_eq!(states(&bookmarks, 1, 6), first);
        let bookmarks = replay(bookmarks, 1, &[Waiting, Replayed]);
        let expected = [Waiting, Replayed, Waiting, Replayed, Superseded, Waiting, Waiting];
        assert_eq!(states(&bookmarks, 1, 7), expected);
    }

    #[test]
    fn a_shelf_that_was_created_again_starts_over() {
        let bookmarks = replay(Bookmarks::new(BTreeMap::new()), 1, &[Superseded, Replayed]);
        assert_eq!(states(&bookmarks, 2, 2), [Waiting; 2]);
        assert_eq!(states(&replay(bookmarks, 2, &[Replayed]), 2, 2), [Replayed, Waiting]);
    }

    #[test]
    fn too_many_runs_never_turn_a_letter_into_a_delivered_one() {
        let mut all = [Superseded, Replayed].repeat(MAX_RUNS + 1);
        all[3] = Waiting;
        let bookmarks = replay(Bookmarks::new(BTreeMap::new()), 1, &all);
        assert_eq!(states(&bookmarks, 1, 5), [Handled, Handled, Handled, Waiting, Handled]);
    }
}
