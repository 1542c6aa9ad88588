//! The regular expressions that `regex_router` and `topic_name_matches` apply to a topic's name.

use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Result, work};
use shardgate_regex::{Flags, OutOfSteps, Regex};

/// Limits a search. An earlier transform can build the topic's name from record data, so the name
/// can be long.
const MAX_STEPS: usize = 1_000_000;

/// Compiles `pattern` to match only a whole text, as Java's `matches` does.
pub(super) fn whole_match(key: &str, pattern: &str) -> Result<Regex, ConfigError> {
    regex(key, pattern).and_then(|_| regex(key, &format!("^(?:{pattern})$")))
}

pub(super) fn regex(key: &str, pattern: &str) -> Result<Regex, ConfigError> {
    Regex::ascii(pattern, Flags::default()).map_err(|error| {
        ConfigError::new(format!("invalid regular expression: {error}")).under(key)
    })
}

/// Runs a search, and rejects the record if it takes too many steps.
pub(super) fn limited<T>(search: impl FnOnce(&mut usize) -> Result<T, OutOfSteps>) -> Result<T> {
    let mut left = MAX_STEPS;
    let found = search(&mut left);
    work::spend(MAX_STEPS - left);
    found.map_err(|_| Error::reject("matching the topic's name takes more than 1 million steps"))
}
