//! One YAML document, and the mapping from a config error to its line.

use std::path::{Path, PathBuf};

use serde_json::Value;
use shardgate_api::config::ConfigError;

use super::expand::Reference;
use super::outline::Outline;
use super::{Diagnostic, expand, stored_secrets, text, yaml};

#[derive(Clone)]
pub(crate) struct Document {
    pub path: PathBuf,
    /// The base folder for relative paths.
    pub folder: PathBuf,
    /// The parsed content, with `${...}` not expanded.
    pub tree: Value,
    pub(super) outline: Outline,
    pub is_from_api: bool,
    /// Whether to build the pipeline as a [read-only
    /// observer](shardgate_api::Context::is_observer).
    pub is_observer: bool,
    /// The pipeline's names before the one in `renamed_from`. Set only by commands that need them.
    pub earlier_names: Vec<String>,
}

impl Document {
    /// A document that does not come from a file, such as a stored definition.
    pub(crate) fn stored(tree: Value, folder: &Path, is_from_api: bool) -> Self {
        Self {
            path: PathBuf::new(),
            folder: folder.to_owned(),
            tree,
            outline: Outline::default(),
            is_from_api,
            is_observer: false,
            earlier_names: Vec::new(),
        }
    }

    /// Reads all documents of a file. An empty file gives one empty document.
    pub(super) fn read_all(path: &Path) -> Result<Vec<Self>, Diagnostic> {
        let text = text::read(path)
            .map_err(|reason| Diagnostic::new(path, None, format!("the file {reason}")))?;
        Self::parse_all(path, &text)
    }

    /// Like `read_all`, for a file whose text is already known.
    pub(crate) fn parse_all(path: &Path, text: &str) -> Result<Vec<Self>, Diagnostic> {
        let documents =
            yaml::parse(text).map_err(|(line, message)| Diagnostic::new(path, line, message))?;
        let folder =
            std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        let document = |(tree, outline)| Self {
            path: path.to_owned(),
            folder: folder.clone().unwrap_or_default(),
            tree,
            outline,
            is_from_api: false,
            is_observer: false,
            earlier_names: Vec::new(),
        };
        let mut documents: Vec<_> = documents.into_iter().map(document).collect();
        if documents.is_empty() {
            documents.push(document(Default::default()));
        }
        Ok(documents)
    }

    /// The tree with `${...}` expanded. It may hold secrets.
    pub(super) fn expanded(&self) -> Result<Value, Vec<Diagnostic>> {
        self.expand(self.tree.clone())
    }

    /// Expands a part of the tree. Its keys must have the same paths as in the whole tree.
    pub(super) fn expand(&self, mut tree: Value) -> Result<Value, Vec<Diagnostic>> {
        let errors = expand::expand(&mut tree, &mut |key, reference| {
            let is_stored = matches!(Reference::parse(reference)?, Reference::Stored(..));
            match is_stored.then(|| stored_secrets::stand_in(&self.path, key)).flatten() {
                Some(stand_in) => Ok(stand_in.to_owned()),
                None => expand::look_up(reference, &self.folder),
            }
        });
        if errors.is_empty() { Ok(tree) } else { Err(self.locate_all(errors)) }
    }

    pub(super) fn locate(&self, error: &ConfigError) -> Diagnostic {
        // In `{ password:secret }` or `{ password: se,cret }`, YAML parses the secret as a key.
        let key = error.path().iter().try_fold(&self.outline, |outline, key| outline.child(key));
        let is_bare = key.is_some_and(|key| key.is_bare);
        let within = key.and_then(|key| Some(key.block_line? + error.line_in_value()?));
        let line = within.unwrap_or_else(|| self.outline.line_of(error.path())).max(1);
        // An error inside an expression quotes a part of it, which may come from a secret.
        let is_expanded = self
            .tree
            .pointer(&format!("/{}", error.path().join("/")))
            .is_none_or(|value| value.to_string().contains("${"));
        let error = match error.clone() {
            error if is_bare && error.is_unknown_key() => {
                let advice = "unknown key without a value; between `{` and `}`, put a space after each `:`, and quotes around a value with a comma";
                ConfigError::new(advice).moved_to(error.path().to_vec()).without_key()
            }
            error if is_bare => error.without_key(),
            error if is_expanded && error.line_in_value().is_some() => error.without_quotes(),
            error => error,
        };
        Diagnostic::located(&self.path, Some(line), &error)
    }

    /// Locates a connector's error. It is in the section `name`, unless it is about one of the
    /// `errors.dead_letter_*` keys.
    pub(super) fn locate_below(&self, name: &str, error: ConfigError) -> Diagnostic {
        match error.path() {
            [key] if key.starts_with("errors.dead_letter_") => {
                let path = key.split('.').map(str::to_owned).collect();
                self.locate(&error.moved_to(path))
            }
            _ => self.locate(&error.under(name)),
        }
    }

    pub(super) fn locate_all(
        &self,
        errors: impl IntoIterator<Item = ConfigError>,
    ) -> Vec<Diagnostic> {
        errors.into_iter().map(|error| self.locate(&error)).collect()
    }
}
