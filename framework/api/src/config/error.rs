//! The error type for invalid configuration.

use std::fmt;

use serde::de::{self, Expected, Unexpected};

/// An error in a configuration, with the path of its key. The worker adds the file and the line.
///
/// A message never repeats the value, which may have been expanded from a secret. Write the names
/// of other keys in backticks: the worker then omits errors that only follow from an earlier error
/// in one of those keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    kind: Kind,
    path: Vec<String>,
    line_in_value: Option<usize>,
    message: String,
}

/// What is wrong, for code that must react to an error without reading its message.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    /// A required key is absent from the map at the error's path.
    MissingKey {
        key: String,
    },
    /// The last key of the error's path is not a valid key.
    UnknownKey {
        suggestion: Option<String>,
    },
    /// The value is not one of the valid names.
    UnknownName {
        suggestion: Option<String>,
    },
    Other,
}

impl ConfigError {
    /// An error in the section as a whole. Narrow it down with [`under`](Self::under).
    pub fn new(message: impl fmt::Display) -> Self {
        Self::of_kind(Kind::Other, message)
    }

    fn of_kind(kind: Kind, message: impl fmt::Display) -> Self {
        Self { kind, path: Vec::new(), line_in_value: None, message: message.to_string() }
    }

    /// Reports that the required `key` is absent from the section.
    pub fn missing(key: &str) -> Self {
        let message = format!("the key `{key}` is required; add it");
        Self::of_kind(Kind::MissingKey { key: key.into() }, message)
    }

    /// Reports that `given` is not a valid `what`, and suggests the most similar name in `valid`.
    pub fn unknown(what: &str, given: &str, valid: &[&str]) -> Self {
        let suggestion = most_similar(given, valid);
        let message = unknown_message(what, suggestion.as_deref(), valid);
        Self::of_kind(Kind::UnknownName { suggestion }, message)
    }

    /// The name of the absent key, if this error reports one.
    #[doc(hidden)]
    pub fn missing_key(&self) -> Option<&str> {
        match &self.kind {
            Kind::MissingKey { key } => Some(key),
            _ => None,
        }
    }

    /// Whether the last key of the path is not a valid key.
    #[doc(hidden)]
    pub fn is_unknown_key(&self) -> bool {
        matches!(self.kind, Kind::UnknownKey { .. })
    }

    /// The valid name that was probably meant, if this error reports an unknown key or name.
    #[doc(hidden)]
    pub fn suggestion(&self) -> Option<&str> {
        match &self.kind {
            Kind::UnknownKey { suggestion } | Kind::UnknownName { suggestion } => {
                suggestion.as_deref()
            }
            _ => None,
        }
    }

    /// Whether this error involves the key `name`, which a message shows by quoting it in backticks.
    /// A suggestion does not count.
    #[doc(hidden)]
    pub fn involves_key(&self, name: &str) -> bool {
        match &self.kind {
            Kind::MissingKey { key } => key == name,
            Kind::UnknownKey { .. } | Kind::UnknownName { .. } => false,
            Kind::Other => {
                let quotes = self.message.split('`').skip(1).step_by(2);
                quotes
                    .flat_map(|quote| quote.split(|c: char| !c.is_alphanumeric() && c != '_'))
                    .any(|word| word == name)
            }
        }
    }

    /// Prepends `key` to the error's path.
    #[must_use]
    pub fn under(mut self, key: impl Into<String>) -> Self {
        self.path.insert(0, key.into());
        self
    }

    /// Narrows the error down to a line of its value, counted from 0.
    #[must_use]
    pub fn in_line(self, line: usize) -> Self {
        Self { line_in_value: Some(line), ..self }
    }

    /// The line that [`in_line`](Self::in_line) has set.
    #[doc(hidden)]
    pub fn line_in_value(&self) -> Option<usize> {
        self.line_in_value
    }

    /// Replaces the error's path.
    #[must_use]
    pub fn moved_to(self, path: Vec<String>) -> Self {
        Self { path, ..self }
    }

    /// The keys and list indexes that lead to the error.
    pub fn path(&self) -> &[String] {
        &self.path
    }

    /// Replaces everything that the message quotes in backticks with `…`.
    #[must_use]
    #[doc(hidden)]
    pub fn without_quotes(mut self) -> Self {
        self.message = self.message.split('`').step_by(2).collect::<Vec<_>>().join("`…`");
        self
    }

    /// Replaces the last key of the path with `…`.
    #[must_use]
    #[doc(hidden)]
    pub fn without_key(mut self) -> Self {
        if let Some(last) = self.path.last_mut() {
            *last = "…".into();
        }
        self
    }
}

/// The name in `valid` that `given` was probably meant to be.
fn most_similar(given: &str, valid: &[&str]) -> Option<String> {
    let given = given.to_lowercase();
    let similarity = |name: &&str| (strsim::jaro_winkler(&given, name) * 100.0) as u8;
    // A matching last word wins: `schema_registry` means `registry`, although it is closer to `schema`.
    let last_word = valid.iter().copied().find(|name| given.ends_with(&format!("_{name}")));
    let closest =
        || valid.iter().copied().max_by_key(similarity).filter(|name| similarity(name) >= 80);
    last_word.or_else(closest).map(str::to_owned)
}

fn unknown_message(what: &str, suggestion: Option<&str>, valid: &[&str]) -> String {
    match suggestion {
        Some(name) => format!("unknown {what}; did you mean `{name}`?"),
        None if valid.is_empty() => format!("unknown {what}; this type has none of its own"),
        None => format!("unknown {what}; use one of: {}", valid.join(", ")),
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
        let (suggestion, message) = match field.split_once('.') {
            Some((outer, _)) if valid.contains(&outer) => {
                (None, format!("unknown key; write `{outer}:`, and the rest indented below it"))
            }
            Some(_) if valid.contains(&&*field.replace('.', "_")) => {
                (None, format!("unknown key; write it as `{}`", field.replace('.', "_")))
            }
            _ => {
                let suggestion = most_similar(field, valid);
                let message = unknown_message("key", suggestion.as_deref(), valid);
                (suggestion, message)
            }
        };
        Self::of_kind(Kind::UnknownKey { suggestion }, message)
    }

    fn missing_field(field: &'static str) -> Self {
        Self::missing(field)
    }
}
