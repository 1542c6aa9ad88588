//! Errors in config files, and the search for all errors of a document.
//!
//! Each part of a build stops at its first error. To find the others, [`find_all`] removes the
//! invalid keys, adds placeholders for the missing keys, and builds again. Errors that only result
//! from those changes are not reported.

use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardgate_api::config::ConfigError;

use super::document::Document;

const MAX_ROUNDS: usize = 100;

/// These keys are never removed, because everything else in their section would then look wrong.
const NEVER_REMOVED: [&str; 4] = ["source", "sink", "type", "connection"];

/// An error in a config file or a stored definition, with its location.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Diagnostic {
    pub file: PathBuf,
    pub line: Option<usize>,
    /// The path of the key that has the error.
    pub keys: Vec<String>,
    pub message: String,
    /// The error that `message` describes, unless it is about the file as a whole or its syntax.
    /// Secrets are never scrubbed from it, so show only `message`.
    cause: Option<Box<ConfigError>>,
}

impl Diagnostic {
    /// An error in a definition that does not come from a file.
    pub(crate) fn at(keys: Vec<String>, message: impl fmt::Display) -> Self {
        Self::of(&ConfigError::new(message).moved_to(keys))
    }

    pub(crate) fn of(error: &ConfigError) -> Self {
        Self::located(Path::new(""), None, error)
    }

    /// Whether the last key of the path is not a valid key.
    pub(crate) fn is_unknown_key(&self) -> bool {
        self.cause.as_deref().is_some_and(ConfigError::is_unknown_key)
    }

    pub(super) fn located(file: &Path, line: Option<usize>, error: &ConfigError) -> Self {
        let (keys, cause) = (error.path().to_vec(), Some(Box::new(error.clone())));
        Self { keys, cause, ..Self::new(file, line, error) }
    }

    pub(super) fn new(file: &Path, line: Option<usize>, message: impl fmt::Display) -> Self {
        Self {
            file: file.to_owned(),
            line,
            keys: Vec::new(),
            message: message.to_string(),
            cause: None,
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.file.display(), self.message)
    }
}

/// Builds `document`, or returns all of its errors that repeated builds can find.
pub(super) fn find_all<T>(
    document: &Document,
    build: impl Fn(&Document) -> Result<T, Vec<Diagnostic>>,
) -> Result<T, Vec<Diagnostic>> {
    let mut found = match build(document) {
        Ok(built) => return Ok(built),
        Err(found) => found,
    };
    let mut patched =
        PatchedDocument { document: document.clone(), added: Vec::new(), removed: Vec::new() };
    let mut all = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let new: Vec<_> = found
            .iter()
            .filter(|diagnostic| !all.contains(*diagnostic) && !patched.has_caused(diagnostic))
            .collect();
        all.extend(new.into_iter().cloned());
        let changes =
            found.iter().filter(|diagnostic| patched.work_around(diagnostic).is_some()).count();
        found =
            if changes > 0 { build(&patched.document).err().unwrap_or_default() } else { break };
    }
    all.sort_by_key(|diagnostic| (diagnostic.file != document.path, diagnostic.line));
    Err(all)
}

/// A copy of a document, changed to get past the errors that were found so far.
struct PatchedDocument {
    document: Document,
    /// The paths of the placeholders that were added for missing keys.
    added: Vec<Vec<String>>,
    /// The keys that were removed, and the keys that were suggested in their place.
    removed: Vec<String>,
}

impl PatchedDocument {
    /// Whether `diagnostic` is only a result of the changes to the document.
    fn has_caused(&self, diagnostic: &Diagnostic) -> bool {
        let involves_removed_key =
            |cause: &ConfigError| self.removed.iter().any(|key| cause.involves_key(key));
        self.added.iter().any(|path| diagnostic.keys.starts_with(path))
            || diagnostic.cause.as_deref().is_some_and(involves_removed_key)
    }

    /// Changes the document so that the next build gets past `diagnostic`. Returns `None` if that
    /// is not possible.
    fn work_around(&mut self, diagnostic: &Diagnostic) -> Option<()> {
        if diagnostic.file != self.document.path
            || self.added.iter().any(|path| diagnostic.keys.starts_with(path))
        {
            return None;
        }
        let cause = diagnostic.cause.as_deref()?;
        if let Some(key) = cause.missing_key() {
            // This placeholder is valid both as a name and as an address.
            self.at(&diagnostic.keys)?.as_object_mut()?.insert(key.into(), "x".into());
            self.added.push([&diagnostic.keys[..], &[key.into()]].concat());
            return Some(());
        }
        let (key, path) = diagnostic
            .keys
            .split_last()
            .filter(|(key, _)| !NEVER_REMOVED.contains(&key.as_str()))?;
        self.at(path)?.as_object_mut()?.shift_remove(key)?;
        self.removed.push(key.clone());
        self.removed.extend(cause.suggestion().map(str::to_owned));
        Some(())
    }

    fn at(&mut self, path: &[String]) -> Option<&mut Value> {
        path.iter().try_fold(&mut self.document.tree, |value, key| match value {
            Value::Array(items) => items.get_mut(key.parse::<usize>().ok()?),
            other => other.get_mut(key),
        })
    }
}
