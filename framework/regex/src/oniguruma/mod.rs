//! Regular expressions in jq's dialect, which is Oniguruma with its Perl syntax.
//!
//! A search finds the same matches as Oniguruma. If that cannot be guaranteed, the pattern or the
//! search is refused.

mod classes;
mod parser;

use regex_automata::nfa::thompson::State;
use regex_automata::util::look::Look;

use crate::search::{after_byte, first_states};
use crate::{Captures, Flags, OutOfSteps, PatternError, Regex, Searcher};

/// The characters that a text can hold. A pattern for ASCII text compiles to far fewer states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alphabet {
    Ascii,
    Unicode,
}

/// Why a search has no result.
#[derive(Debug, PartialEq, Eq)]
pub enum SearchError {
    OutOfSteps,
    /// Oniguruma might find different matches in this text. The string names the construct, and
    /// quotes neither the pattern nor the text.
    Unsupported(&'static str),
}

impl From<OutOfSteps> for SearchError {
    fn from(_: OutOfSteps) -> Self {
        Self::OutOfSteps
    }
}

/// A compiled expression.
pub struct Pattern {
    regex: Regex,
    /// The name of each group, from group 1 on. Names may repeat.
    names: Vec<Option<String>>,
    /// Whether a loop's body can match the empty string. A backtracking search leaves such a loop
    /// at a different point than our search, so the two agree only on whether there is a match.
    has_empty_loop: bool,
    /// The characters that match a run of the pattern's letters, as `ß` matches `ss`.
    ligatures: Vec<char>,
    class_work: usize,
}

impl Pattern {
    /// Compiles a pattern. The result may be used only on texts in `alphabet`.
    pub fn new(pattern: &str, flags: Flags, alphabet: Alphabet) -> Result<Self, PatternError> {
        let parsed = parser::parse(pattern, flags, alphabet)?;
        let regex = Regex { assertions: Some(holds), ..Regex::compile(&parsed.hir)? };
        let ligatures = match alphabet {
            Alphabet::Ascii => Vec::new(),
            Alphabet::Unicode => classes::ligatures_in(&parsed.caseless_letters),
        };
        Ok(Self {
            regex,
            names: parsed.names,
            has_empty_loop: parsed.has_empty_loop,
            class_work: parsed.class_work,
            ligatures,
        })
    }

    /// The work that compiling took.
    pub fn compile_steps(&self) -> usize {
        self.state_count() + self.class_work / 16
    }

    /// The size of the automaton.
    pub fn state_count(&self) -> usize {
        self.regex.state_count()
    }

    /// The name of each group, from group 1 on.
    pub fn names(&self) -> &[Option<String>] {
        &self.names
    }

    /// Whether `text` has a match. The work is subtracted from `steps`.
    pub fn is_match(&self, text: &str, steps: &mut usize) -> Result<bool, SearchError> {
        self.check_ligatures(text, steps)?;
        Ok(self.regex.is_match(text, steps)?)
    }

    /// Iterates over the matches. With `skips_empty`, the search backtracks from an empty match.
    pub fn matches<'a>(&'a self, text: &'a str, skips_empty: bool) -> Matches<'a> {
        let mut searcher = Searcher::new(&self.regex, text);
        searcher.skips_empty = skips_empty;
        Matches { pattern: self, text, searcher, from: 0 }
    }

    fn check_ligatures(&self, text: &str, steps: &mut usize) -> Result<(), SearchError> {
        if self.ligatures.is_empty() {
            return Ok(());
        }
        *steps = steps.checked_sub(text.len() / 16).ok_or(OutOfSteps)?;
        if text.chars().any(|c| self.ligatures.binary_search(&c).is_ok()) {
            return Err(SearchError::Unsupported(
                "ignoring case where one character stands for several letters of the pattern",
            ));
        }
        Ok(())
    }

    /// Whether a match may begin at `byte`, in the middle of a character. Oniguruma treats such a
    /// byte as the code point with that number, whose UTF-8 is 0xC2 followed by the byte.
    fn may_begin_inside(&self, byte: u8) -> bool {
        let nfa = &self.regex.nfa;
        let may_hold = |look| matches!(look, Look::WordUnicode | Look::WordUnicodeNegate);
        first_states(nfa, may_hold).any(|state| {
            let second = after_byte(state, 0xC2).map(|id| nfa.state(id));
            matches!(state, State::Match { .. })
                || second.and_then(|state| after_byte(state, byte)).is_some()
        })
    }
}

/// The matches in one text, in the order of jq's global search.
pub struct Matches<'a> {
    pattern: &'a Pattern,
    text: &'a str,
    searcher: Searcher<'a>,
    from: usize,
}

impl Matches<'_> {
    /// Returns the next match. The work is subtracted from `steps`.
    pub fn next(&mut self, steps: &mut usize) -> Result<Option<Captures>, SearchError> {
        if self.from == 0 {
            self.pattern.check_ligatures(self.text, steps)?;
        }
        // After an empty match, jq advances by one byte, which can land inside a character.
        while self.from < self.text.len() && !self.text.is_char_boundary(self.from) {
            *steps = steps.checked_sub(1 + self.pattern.state_count() / 8).ok_or(OutOfSteps)?;
            if self.pattern.may_begin_inside(self.text.as_bytes()[self.from]) {
                return Err(SearchError::Unsupported(
                    "a global search with an empty match before a character outside ASCII",
                ));
            }
            self.from += 1;
        }
        let Some(found) = self.searcher.search(self.from, steps)? else { return Ok(None) };
        if self.pattern.has_empty_loop {
            return Err(SearchError::Unsupported(
                "the position of a match with a repeated group that can be empty, such as (a*)*",
            ));
        }
        let whole = found.whole();
        self.from = whole.end + usize::from(whole.is_empty());
        Ok(Some(found))
    }
}

/// Whether an assertion holds. The automaton has no assertions for Oniguruma's `$` and `^`, so the
/// parser represents them by the CRLF assertions.
fn holds(look: Look, text: &str, at: usize) -> bool {
    let Some((before, after)) = text.split_at_checked(at) else { return false };
    let is_word = |c: Option<char>| c.is_some_and(classes::is_word);
    let is_boundary = || is_word(before.chars().next_back()) != is_word(after.chars().next());
    match look {
        Look::Start => before.is_empty(),
        Look::End => after.is_empty(),
        Look::StartCRLF => before.is_empty() || (before.ends_with('\n') && !after.is_empty()),
        Look::EndCRLF => after.is_empty() || after == "\n",
        Look::EndLF => after.is_empty() || after.starts_with('\n'),
        Look::WordUnicode => is_boundary(),
        Look::WordUnicodeNegate => !is_boundary(),
        _ => false,
    }
}
