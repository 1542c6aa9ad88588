//! The error for a record that does not match its schema or exceeds a limit.

use std::borrow::Cow;
use std::fmt::{self, Write};

use shardgate_api::json::Json;
use shardgate_api::work;

/// The same limits as those of [`Json`].
const MAX_DEPTH: usize = 128;
pub(crate) const MAX_BYTES: usize = 32 << 20;

/// The approximate memory of a list item, a field and a container, excluding their text.
pub(crate) const ITEM_BYTES: usize = size_of::<Json>();
pub(crate) const FIELD_BYTES: usize = ITEM_BYTES + 56;
const CONTAINER_BYTES: usize = 96;

/// Longer names and paths are truncated in messages.
const SHOWN_CHARS: usize = 80;
const SHOWN_STEPS: usize = 12;

pub(crate) type Fit<T = ()> = Result<T, Misfit>;

/// Why a record cannot be encoded or decoded. The message names the field and never quotes a value.
#[derive(Debug)]
pub(crate) struct Misfit(Box<Details>);

#[derive(Debug)]
struct Details {
    /// The path to the field, innermost step first.
    path: Vec<Step>,
    /// The rest of a sentence that begins with "the field `a.b`".
    fault: Cow<'static, str>,
    is_limit: bool,
}

#[derive(Debug)]
enum Step {
    Field(String),
    Item(usize),
}

impl Misfit {
    pub(crate) fn new(fault: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Details { path: Vec::new(), fault: fault.into(), is_limit: false }))
    }

    pub(crate) fn limit(fault: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Details { path: Vec::new(), fault: fault.into(), is_limit: true }))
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

impl From<shardgate_api::Error> for Misfit {
    fn from(error: shardgate_api::Error) -> Self {
        Self::limit(format!("cannot be read: {error}"))
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { path, fault, .. } = &*self.0;
        if path.is_empty() {
            return write!(f, "it {fault}");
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
        write!(f, "the field `{shown}{rest}` {fault}")
    }
}

/// Counts the memory of one record before that memory is allocated.
#[derive(Default)]
pub(crate) struct Meter {
    bytes: usize,
}

impl Meter {
    pub(crate) fn take(&mut self, bytes: usize) -> Fit {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES { Err(too_large()) } else { Ok(()) }
    }

    /// Counts the text of a scalar after it was built. That is safe, because the text is at most a
    /// few times as long as its input.
    pub(crate) fn take_text(&mut self, json: Json) -> Fit<Json> {
        let text = match &json {
            Json::Number(number) => number.as_written(),
            other => other.as_str(),
        };
        self.take(text.map_or(0, str::len)).map(|()| json)
    }

    /// Counts a container at nesting level `depth`, and returns the level of its contents.
    pub(crate) fn enter(&mut self, depth: usize) -> Fit<usize> {
        self.take(CONTAINER_BYTES).and_then(|()| deeper(depth))
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        work::spend_on_bytes(self.bytes.min(MAX_BYTES));
    }
}

pub(crate) fn too_large() -> Misfit {
    Misfit::limit(format!("makes the record take more than {}MiB of memory", MAX_BYTES >> 20))
}

pub(crate) fn deeper(depth: usize) -> Fit<usize> {
    if depth == MAX_DEPTH {
        return Err(Misfit::limit(format!("is nested more than {MAX_DEPTH} levels deep")));
    }
    Ok(depth + 1)
}
