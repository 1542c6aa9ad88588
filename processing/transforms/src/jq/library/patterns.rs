//! Compiles and caches jq's regular expressions. A pattern can come from a record, so this can
//! happen at run time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use shardgate_regex::oniguruma::{Alphabet, Pattern};
use shardgate_regex::{Flags, MAX_COMPILED_BYTES, PatternError};

use crate::jq::meter;
use crate::jq::syntax::tree::{Term, for_each_child, literal};
use crate::jq::value::Error;

const MAX_GROUPS: usize = 100;

/// The memory that parsing uses for each byte of a pattern, before the compiled size is checked.
const PARSED_BYTES: usize = 1024;

/// The steps charged for each byte of an invalid pattern.
const INVALID_STEPS: usize = 48;

/// The steps charged for a pattern that turns out to be too large.
const TOO_LARGE_STEPS: usize = MAX_COMPILED_BYTES / 16;

/// The limits of each thread's cache: the number of patterns, and the sum of their states and
/// bytes.
const CACHED_PATTERNS: usize = 64;
const CACHED_SIZE: usize = 64_000;

struct Cached {
    source: String,
    flags: Flags,
    alphabet: Alphabet,
    pattern: Rc<Pattern>,
}

thread_local! {
    static CACHE: RefCell<VecDeque<Cached>> = const { RefCell::new(VecDeque::new()) };
}

/// The parsed flags of a regex function.
pub(crate) struct Options {
    pub flags: Flags,
    pub is_global: bool,
    pub skips_empty: bool,
}

impl Options {
    /// As in jq, `m` lets `.` match a line break, and `s` changes nothing.
    pub(crate) fn parse(letters: &str) -> Result<Self, PatternError> {
        if !letters.chars().all(|letter| "gnimslxp".contains(letter)) {
            return Err(PatternError::Syntax("the flags are g, i, m, n, p, s and x".into()));
        }
        if letters.contains('l') {
            return Err(PatternError::Unsupported("the flag l"));
        }
        let flags = Flags {
            case_insensitive: letters.contains('i'),
            multi_line: false,
            dot_matches_new_line: letters.contains(['m', 'p']),
            ignore_whitespace: letters.contains('x'),
        };
        Ok(Self { flags, is_global: letters.contains('g'), skips_empty: letters.contains('n') })
    }
}

/// Compiles a pattern. A cached pattern is charged like a new one, so that no result depends on
/// earlier records.
pub(crate) fn compile(
    source: &str,
    flags: Flags,
    alphabet: Alphabet,
) -> Result<Rc<Pattern>, Error> {
    meter::borrow(source.len().saturating_mul(PARSED_BYTES));
    meter::steps(200 + source.len());
    let pattern = cached(source, flags, alphabet).map_err(|error| {
        meter::steps(source.len() * INVALID_STEPS);
        fail(error)
    })?;
    meter::steps(pattern.compile_steps());
    if pattern.names().len() > MAX_GROUPS {
        meter::stop("a regular expression may have up to 100 groups");
    }
    Ok(pattern)
}

/// Returns a catchable error only if jq would fail too. Any other error stops the run, because
/// catching it would give a different result than jq.
pub(crate) fn fail(error: PatternError) -> Error {
    match error {
        PatternError::Syntax(_) => return Error::str(describe(&error)),
        PatternError::TooLarge => meter::steps(TOO_LARGE_STEPS),
        PatternError::Unsupported(_) => {}
    }
    meter::stop(describe(&error))
}

fn describe(error: &PatternError) -> String {
    format!("invalid regular expression: {error}")
}

fn cached(source: &str, flags: Flags, alphabet: Alphabet) -> Result<Rc<Pattern>, PatternError> {
    CACHE.with_borrow_mut(|cache| {
        let key = (source, flags, alphabet);
        if let Some(found) = cache.iter().find(|it| (&*it.source, it.flags, it.alphabet) == key) {
            return Ok(Rc::clone(&found.pattern));
        }
        let pattern = Rc::new(Pattern::new(source, flags, alphabet)?);
        let new = Cached { source: source.into(), flags, alphabet, pattern: Rc::clone(&pattern) };
        cache.truncate(CACHED_PATTERNS - 1);
        cache.push_front(new);
        let mut total = 0;
        cache.retain(|it| {
            let size = it.pattern.state_count().max(it.source.len());
            let fits = total + size <= CACHED_SIZE;
            total += if fits { size } else { 0 };
            fits
        });
        Ok(pattern)
    })
}

/// Finds a call with a literal pattern and flags that are not supported. Returns the function's
/// name and the reason. `hidden` lists the functions that the expression defines itself.
pub(crate) fn find_unsupported<'s>(
    term: &mut Term<'s>,
    hidden: &mut Vec<&'s str>,
) -> Option<(&'s str, String)> {
    match term {
        Term::Def(definitions, _) => hidden.extend(definitions.iter().map(|it| it.name)),
        Term::Call(name, arguments) if !hidden.contains(name) => {
            if let Some(Err(error @ PatternError::Unsupported(_))) = try_literal(name, arguments) {
                return Some((name, describe(&error)));
            }
        }
        _ => {}
    }
    let mut found = None;
    for_each_child(term, &mut |child| {
        found = found.take().or_else(|| find_unsupported(child, hidden))
    });
    found
}

fn try_literal(function: &str, arguments: &[Term<'_>]) -> Option<Result<Pattern, PatternError>> {
    let flags = match (function, arguments) {
        ("test" | "match" | "capture" | "scan" | "splits", [_]) | ("sub" | "gsub", [_, _]) => {
            String::new()
        }
        ("test" | "match" | "capture" | "scan" | "splits" | "split", [_, flags])
        | ("sub" | "gsub", [_, _, flags]) => match flags {
            Term::Call("null", _) => String::new(),
            flags => literal(flags)?,
        },
        _ => return None,
    };
    let source = literal(&arguments[0])?;
    Some(Options::parse(&flags).and_then(|it| Pattern::new(&source, it.flags, Alphabet::Ascii)))
}
