//! Counts dead letters by their reason.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Further reasons are counted together, so that a status report stays small.
const MAX_REASONS: usize = 10;
const MAX_REASON_BYTES: usize = 300;
const OTHER_REASONS: &str = "other reasons";

/// How many dead letters had one reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReasonCount {
    /// The first such reason. Reasons that differ only in their numbers count as the same.
    pub reason: String,
    /// The number of dead letters.
    pub count: u64,
    /// When the last of them was rejected.
    pub last_at: Timestamp,
}

/// Counts of dead letters, by reason.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeadLetterCounts(pub Vec<ReasonCount>);

impl DeadLetterCounts {
    /// Counts `count` dead letters, of which the last was rejected at `at`.
    pub fn add(&mut self, reason: &str, count: u64, at: Timestamp) {
        fn words(reason: &str) -> impl Iterator<Item = u8> {
            reason.bytes().filter(|byte| !byte.is_ascii_digit()).take(MAX_REASON_BYTES / 2)
        }
        let index_of =
            |reason| self.0.iter().position(|each| words(&each.reason).eq(words(reason)));
        let is_full = self.0.len() >= MAX_REASONS;
        let reason = if is_full && index_of(reason).is_none() { OTHER_REASONS } else { reason };
        match index_of(reason) {
            Some(index) => {
                let known = &mut self.0[index];
                known.count = known.count.saturating_add(count);
                known.last_at = known.last_at.max(at);
            }
            None => {
                // Part of a secret would not be recognised and hidden, so no word is cut in two.
                let kept = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
                let whole_words = kept.trim_end_matches(|each: char| !each.is_whitespace());
                let reason = if kept == reason { kept } else { whole_words }.to_owned();
                self.0.push(ReasonCount { reason, count, last_at: at });
            }
        }
    }

    /// Adds the counts of `other`, and puts the most frequent reason first.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|each| self.add(&each.reason, each.count, each.last_at));
        self.0.sort_by_key(|each| std::cmp::Reverse(each.count));
    }

    /// The number of dead letters.
    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |sum, each| sum.saturating_add(each.count))
    }

    /// Whether there is no dead letter.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasons_are_grouped_without_their_numbers_and_stay_few() {
        let (mut counts, now) = (DeadLetterCounts::default(), Timestamp::UNIX_EPOCH);
        (8..12).for_each(|column| counts.add(&format!("invalid at column {column}"), 1, now));
        ('a'..='z').for_each(|letter| counts.add(&letter.to_string().repeat(1000), 1, now));
        assert_eq!((&*counts.0[0].reason, counts.0[0].count), ("invalid at column 8", 4));
        assert_eq!((counts.0.len(), counts.total()), (MAX_REASONS + 1, 30));
    }
}
