//! Compiles the regular expressions of jq, which are known only when a record reaches them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use shardgate_regex::{Flags, MAX_COMPILED_BYTES, PatternError, Regex};

use super::meter;
use super::value::Error;

const MAX_GROUPS: usize = 100;

/// What parsing takes for each byte of a pattern, before its size is checked.
const PARSED_BYTES: usize = 1024;

/// What it costs to find out that a pattern is too large.
const TOO_LARGE_STEPS: usize = MAX_COMPILED_BYTES / 16;

/// Each thread keeps this many patterns, if their states and their bytes are at most this many.
const CACHED_PATTERNS: usize = 32;
const CACHED_SIZE: usize = 1000;

thread_local! {
    static CACHE: RefCell<VecDeque<(String, Flags, Rc<Regex>)>> = const { RefCell::new(VecDeque::new()) };
}

/// A cached pattern is charged like a new one, so that no result depends on earlier records.
pub(super) fn compile(pattern: &str, flags: Flags) -> Result<Rc<Regex>, Error> {
    meter::borrow(pattern.len().saturating_mul(PARSED_BYTES));
    meter::steps(200 + pattern.len());
    let regex = cached(pattern, flags).map_err(|error| {
        if matches!(error, PatternError::TooLarge) {
            meter::steps(TOO_LARGE_STEPS);
        }
        Error::str(format_args!("invalid regular expression: {error}"))
    })?;
    meter::steps(regex.state_count());
    if regex.group_count() > 1 + MAX_GROUPS {
        return Err(Error::str("a regular expression may have up to 100 groups"));
    }
    Ok(regex)
}

fn cached(pattern: &str, flags: Flags) -> Result<Rc<Regex>, PatternError> {
    CACHE.with_borrow_mut(|cache| {
        if let Some((.., regex)) = cache.iter().find(|it| it.0 == pattern && it.1 == flags) {
            return Ok(Rc::clone(regex));
        }
        let regex = Rc::new(Regex::ascii(pattern, flags)?);
        if regex.state_count().max(pattern.len()) <= CACHED_SIZE {
            cache.truncate(CACHED_PATTERNS - 1);
            cache.push_front((pattern.to_owned(), flags, Rc::clone(&regex)));
        }
        Ok(regex)
    })
}
