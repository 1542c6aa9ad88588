//! A mistake in a configuration.

use std::fmt;

use serde::de::{self, Expected, Unexpected};

/// A mistake, and the key that holds it. The worker adds file and line.
///
/// A message never repeats the value, which may have been expanded from a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    path: Vec<String>,
    line_in_value: Option<usize>,
    message: String,
}

impl ConfigError {
    /// A mistake in the section as a whole. Narrow it down with [`under`](Self::under).
    pub fn new(message: impl fmt::Display) -> Self {
        Self { path: Vec::new(), line_in_value: None, message: message.to_string() }
    }

    /// Says that `given` is no valid `what`, and suggests the nearest of `valid`.
    pub fn unknown(what: &str, given: &str, valid: &[&str]) -> Self {
        let given = given.to_lowercase();
        let likeness = |name: &&str| (strsim::jaro_winkler(&given, name) * 100.0) as u8;
        // Of `schema_registry`, the last word says more than the letters that it shares with `schema`.
        let last_word = valid.iter().find(|name| given.ends_with(&format!("_{name}")));
        if let Some(name) = last_word {
            return Self::new(format!("unknown {what}; did you mean `{name}`?"));
        }
        match valid.iter().copied().max_by_key(likeness) {
            Some(nearest) if likeness(&nearest) >= 80 => {
                Self::new(format!("unknown {what}; did you mean `{nearest}`?"))
            }
            Some(_) => Self::new(format!("unknown {what}; use one of: {}", valid.join(", "))),
            None => Self::new(format!("unknown {what}; this type has none of its own")),
        }
    }

    /// Moves the mistake below `key`.
    #[must_use]
    pub fn under(mut self, key: impl Into<String>) -> Self {
        self.path.insert(0, key.into());
        self
    }

    /// Narrows the mistake down to a line of its value, counted from 0.
    #[must_use]
    pub fn in_line(self, line: usize) -> Self {
        Self { line_in_value: Some(line), ..self }
    }

    /// What [`in_line`](Self::in_line) has set.
    #[doc(hidden)]
    pub fn line_in_value(&self) -> Option<usize> {
        self.line_in_value
    }

    /// The same mistake, at the key that `path` leads to.
    #[must_use]
    pub fn moved_to(self, path: Vec<String>) -> Self {
        Self { path, ..self }
    }

    /// The keys and list indexes that lead to the mistake.
    pub fn path(&self) -> &[String] {
        &self.path
    }

    /// The same mistake, without what its message quotes in backticks.
    #[must_use]
    #[doc(hidden)]
    pub fn without_quotes(mut self) -> Self {
        self.message = self.message.split('`').step_by(2).collect::<Vec<_>>().join("`…`");
        self
    }

    /// The same mistake, with its last key replaced by `…`.
    #[must_use]
    #[doc(hidden)]
    pub fn without_key(mut self) -> Self {
        if let Some(last) = self.path.last_mut() {
            *last = "…".into();
        }
        self
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path.join(".").escape_debug())?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}

impl de::Error for ConfigError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message)
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Seq => "a list",
            Unexpected::Map => "a map",
            Unexpected::Unit => "no value",
            _ => "a single value",
        };
        let expected = expected.to_string();
        if ["a map", "a list"].contains(&found) && expected == "a string" {
            return Self::new(format!(
                "expected text, found {found}; put quotes around text that begins with `{{` or `[`, or holds `: `, or write it below a `|`"
            ));
        }
        let expected = if expected.starts_with("struct ") { "a map of keys" } else { &expected };
        Self::new(format!("expected {expected}, found {found}"))
    }

    fn invalid_value(_: Unexpected, expected: &dyn Expected) -> Self {
        Self::new(format!("out of range: expected {expected}"))
    }

    fn unknown_variant(variant: &str, valid: &'static [&'static str]) -> Self {
        Self::unknown("value", variant, valid)
    }

    fn unknown_field(field: &str, valid: &'static [&'static str]) -> Self {
        match field.split_once('.') {
            Some((outer, _)) if valid.contains(&outer) => {
                Self::new(format!("unknown key; write `{outer}:`, and the rest indented below it"))
            }
            Some(_) if valid.contains(&&*field.replace('.', "_")) => {
                Self::new(format!("unknown key; write it as `{}`", field.replace('.', "_")))
            }
            _ => Self::unknown("key", field, valid),
        }
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new(format!("the key `{field}` is required; add it"))
    }
}
