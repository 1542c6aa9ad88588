//! Why a record and a schema do not go together, and the limits on one record.

use std::borrow::Cow;
use std::fmt::{self, Write};

use shardgate_api::json::Json;
use shardgate_api::work;

/// The limits of [`Json`].
const MAX_DEPTH: usize = 128;
pub(crate) const MAX_BYTES: usize = 32 << 20;

/// About what an item of a list, a field and either container take beside their text.
pub(crate) const ITEM_BYTES: usize = size_of::<Json>();
pub(crate) const FIELD_BYTES: usize = ITEM_BYTES + 56;
const CONTAINER_BYTES: usize = 96;

/// A longer name or path is cut off in a message.
const SHOWN_CHARS: usize = 80;
const SHOWN_STEPS: usize = 12;

pub(crate) type Fit<T = ()> = Result<T, Misfit>;

/// It names fields and never quotes a value.
#[derive(Debug)]
pub(crate) struct Misfit(Box<Details>);

#[derive(Debug)]
struct Details {
    /// Innermost first.
    path: Vec<Step>,
    /// Follows "the field `a.b`".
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

    /// How far into the value it lies.
    pub(crate) fn depth(&self) -> usize {
        self.0.path.len()
    }

    /// Whether no other schema, and no other branch of a union, is worth trying.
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

/// Counts what one record has taken, before it is taken.
#[derive(Default)]
pub(crate) struct Meter {
    bytes: usize,
}

impl Meter {
    pub(crate) fn take(&mut self, bytes: usize) -> Fit {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES { Err(too_large()) } else { Ok(()) }
    }

    /// Counts the text of a single value, which is at most a few times as long as its input.
    pub(crate) fn take_text(&mut self, json: Json) -> Fit<Json> {
        let text = match &json {
            Json::Number(number) => number.as_written(),
            other => other.as_str(),
        };
        self.take(text.map_or(0, str::len)).map(|()| json)
    }

    /// Counts a container that lies in `depth` others, and returns the depth of its contents.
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
