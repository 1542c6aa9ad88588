//! The error for a record that does not match its schema or exceeds a limit.

use std::borrow::Cow;
use std::fmt::{self, Write};

use shardgate_api::json::Json;

/// Longer names and paths are truncated in messages.
const SHOWN_CHARS: usize = 80;
const SHOWN_STEPS: usize = 12;

pub(crate) type CodecResult<T = ()> = Result<T, CodecError>;

/// Why a record cannot be encoded or decoded. The message names the field and never quotes a value.
#[derive(Debug)]
pub(crate) struct CodecError(Box<Details>);

#[derive(Debug)]
struct Details {
    /// The path to the field, innermost step first.
    path: Vec<Step>,
    /// The rest of a sentence that begins with "the field `a.b`".
    reason: Cow<'static, str>,
    is_limit: bool,
    /// Whether `reason` is a whole sentence.
    is_sentence: bool,
}

#[derive(Debug)]
enum Step {
    Field(String),
    Item(usize),
}

impl CodecError {
    pub(crate) fn new(reason: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Details {
            path: Vec::new(),
            reason: reason.into(),
            is_limit: false,
            is_sentence: false,
        }))
    }

    pub(crate) fn limit(reason: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Details {
            path: Vec::new(),
            reason: reason.into(),
            is_limit: true,
            is_sentence: false,
        }))
    }

    /// An error that names its field already.
    pub(crate) fn sentence(error: shardgate_api::Error) -> Self {
        let mut this = Self::new(error.to_string());
        this.0.is_sentence = true;
        this
    }

    pub(crate) fn expected(what: &str, found: &Json) -> Self {
        Self::new(format!("is {}, and must be {what}", found.kind()))
    }

    pub(crate) fn missing() -> Self {
        Self::new("is missing, and has no valid default")
    }

    pub(crate) fn unknown(name: &str) -> Self {
        Self::new("is not in the schema; see `on_unknown_field`").in_field(name)
    }

    pub(crate) fn in_field(mut self, name: &str) -> Self {
        self.0.path.push(Step::Field(name.chars().take(SHOWN_CHARS).collect()));
        self
    }

    pub(crate) fn in_item(mut self, index: usize) -> Self {
        self.0.path.push(Step::Item(index));
        self
    }

    /// The nesting depth of the field that caused the error.
    pub(crate) fn depth(&self) -> usize {
        self.0.path.len()
    }

    /// Whether the error is final, so that no other schema or union branch should be tried.
    pub(crate) fn is_limit(&self) -> bool {
        self.0.is_limit
    }
}

impl From<shardgate_api::Error> for CodecError {
    fn from(error: shardgate_api::Error) -> Self {
        Self::limit(format!("cannot be read: {error}"))
    }
}

impl fmt::Display for CodecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { path, reason, is_sentence, .. } = &*self.0;
        if *is_sentence {
            return f.write_str(reason);
        }
        if path.is_empty() {
            return write!(f, "it {reason}");
        }
        let mut shown = String::new();
        for step in path.iter().rev().take(SHOWN_STEPS) {
            match step {
                Step::Field(name) if shown.is_empty() => write!(shown, "{}", name.escape_debug())?,
                Step::Field(name) => write!(shown, ".{}", name.escape_debug())?,
                Step::Item(index) => write!(shown, "[{index}]")?,
            }
        }
        let rest = if path.len() > SHOWN_STEPS { "…" } else { "" };
        write!(f, "the field `{shown}{rest}` {reason}")
    }
}
