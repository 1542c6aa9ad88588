//! Regular expressions whose searches count their work and stop at a limit.
//!
//! `regex-syntax` or [`oniguruma`] parses a pattern, and `regex-automata` compiles it. This crate
//! implements the search, because no engine of the `regex` family can be interrupted or reports its
//! work. The count depends only on the pattern and the text, so a retry gives the same result.
//!
//! This crate is internal to the built-in transforms and formats. It is not a stable API.

mod ascii;
pub mod oniguruma;
mod search;

use std::fmt;

use regex_automata::PatternID;
use regex_automata::nfa::thompson::{Compiler, NFA};
use regex_automata::util::interpolate;
use regex_automata::util::look::Look;
use regex_syntax::ast::parse::ParserBuilder;
use regex_syntax::hir::Hir;
use regex_syntax::hir::translate::TranslatorBuilder;

use self::search::StartBytes;
pub use self::search::{Captures, OutOfSteps, Searcher};

/// The maximum memory of a compiled expression.
pub const MAX_COMPILED_BYTES: usize = 4 << 20;

/// A search can hold the position of every group in every state. This limit keeps that memory under
/// 32 MiB.
const MAX_STATES_TIMES_GROUPS: usize = 1 << 20;

/// Limits nesting, because the compiler recurses once for each level.
const MAX_NESTING: u32 = 100;

thread_local! {
    /// The compiler is reused, because allocating its tables takes longer than compiling a short
    /// pattern.
    static COMPILER: Compiler = {
        let mut compiler = Compiler::new();
        compiler.configure(NFA::config().nfa_size_limit(Some(MAX_COMPILED_BYTES)));
        compiler
    };
}

/// The initial values of a pattern's flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub case_insensitive: bool,
    pub multi_line: bool,
    pub dot_matches_new_line: bool,
    pub ignore_whitespace: bool,
}

/// Why a pattern cannot be compiled.
#[derive(Debug)]
pub enum PatternError {
    /// A syntax error. The message never quotes the pattern, which can come from a record.
    Syntax(String),
    /// The name of a construct that the original engine may accept, but this engine does not.
    Unsupported(&'static str),
    TooLarge,
}

impl PatternError {
    fn syntax(reason: impl fmt::Display) -> Self {
        Self::Syntax(reason.to_string())
    }
}

impl fmt::Display for PatternError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Syntax(reason) => f.write_str(reason),
            Self::Unsupported(construct) => write!(f, "{construct} is not supported"),
            Self::TooLarge => f.write_str("the compiled expression exceeds the size limit"),
        }
    }
}

/// Whether an assertion holds at a position of a text.
type Assertions = fn(Look, &str, usize) -> bool;

/// A compiled expression.
pub struct Regex {
    nfa: NFA,
    start_bytes: StartBytes,
    /// Replaces the meaning that `regex-automata` gives to anchors and word boundaries.
    assertions: Option<Assertions>,
}

impl Regex {
    /// Compiles a pattern in which `\w`, `\d`, `\s`, `\b` and case folding cover only ASCII.
    pub fn ascii(pattern: &str, flags: Flags) -> Result<Self, PatternError> {
        let mut parser = ParserBuilder::new();
        parser.nest_limit(MAX_NESTING).ignore_whitespace(flags.ignore_whitespace);
        let mut tree =
            parser.build().parse(pattern).map_err(|error| PatternError::syntax(error.kind()))?;
        ascii::restrict(&mut tree, flags.case_insensitive)?;
        let translated = TranslatorBuilder::new()
            .multi_line(flags.multi_line)
            .dot_matches_new_line(flags.dot_matches_new_line)
            .build()
            .translate(pattern, &tree);
        Self::compile(&translated.map_err(|error| PatternError::syntax(error.kind()))?)
    }

    /// Compiles a pattern with the syntax and the Unicode classes of the `regex` crate.
    pub fn unicode(pattern: &str) -> Result<Self, PatternError> {
        let mut parser = regex_syntax::ParserBuilder::new().nest_limit(MAX_NESTING).build();
        Self::compile(&parser.parse(pattern).map_err(|_| PatternError::syntax("invalid syntax"))?)
    }

    fn compile(hir: &Hir) -> Result<Self, PatternError> {
        let nfa = COMPILER.with(|compiler| compiler.build_from_hir(hir).ok());
        let nfa = nfa.ok_or(PatternError::TooLarge)?;
        let regex = Self { start_bytes: StartBytes::of(&nfa), nfa, assertions: None };
        if regex.state_count().saturating_mul(regex.group_count()) > MAX_STATES_TIMES_GROUPS {
            return Err(PatternError::TooLarge);
        }
        Ok(regex)
    }

    /// The size of the automaton. Compiling takes time in proportion to it.
    pub fn state_count(&self) -> usize {
        self.nfa.states().len()
    }

    /// The number of groups, including group 0, which is the whole match.
    pub fn group_count(&self) -> usize {
        self.nfa.group_info().group_len(PatternID::ZERO)
    }

    /// The name of each group, in order.
    pub fn group_names(&self) -> impl Iterator<Item = Option<&str>> {
        self.nfa.group_info().pattern_names(PatternID::ZERO)
    }

    /// Whether `text` has a match. The work is subtracted from `steps`.
    pub fn is_match(&self, text: &str, steps: &mut usize) -> Result<bool, OutOfSteps> {
        Searcher::without_groups(self, text).next(steps).map(|found| found.is_some())
    }

    /// Replaces the first match. In `replacement`, `${1}` and `${name}` are groups and `$$` is `$`.
    pub fn replace_first(
        &self,
        text: &str,
        replacement: &str,
        steps: &mut usize,
    ) -> Result<String, OutOfSteps> {
        let Some(found) = Searcher::new(self, text).next(steps)? else { return Ok(text.into()) };
        let mut replaced = text[..found.whole().start].to_owned();
        interpolate::string(
            replacement,
            |index, output| output.extend(found.group(index).map(|range| &text[range])),
            |name| self.nfa.group_info().to_index(PatternID::ZERO, name),
            &mut replaced,
        );
        Ok(replaced + &text[found.whole().end..])
    }
}

#[cfg(test)]
mod tests;
