//! Selects dead letters by their reason and by when they were written.

use shardgate_api::{StoredLetter, Timestamp};

/// Selects the dead letters that meet all of its conditions.
#[derive(Clone, Debug, Default)]
pub struct DeadLetterFilter {
    /// Text that the reason contains, in any letter case.
    pub reason: Option<String>,
    /// Written at this time or later.
    pub from: Option<Timestamp>,
    /// Written before this time.
    pub to: Option<Timestamp>,
}

impl DeadLetterFilter {
    /// Whether it selects `letter`.
    pub fn selects(&self, letter: &StoredLetter) -> bool {
        let reason = letter.detail("__connect.errors.exception.message").unwrap_or_default();
        self.from.is_none_or(|from| letter.written >= from)
            && self.to.is_none_or(|to| letter.written < to)
            && (self.reason.as_ref())
                .is_none_or(|text| reason.to_lowercase().contains(&text.to_lowercase()))
    }
}
