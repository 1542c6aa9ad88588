//! Errors in config files, and the search for all errors of a document.
//!
//! Each part of a build stops at its first error. To find the others, [`find_all`] removes the
//! invalid keys, adds placeholders for the missing keys, and builds again. Errors that only result
//! from those changes are not reported.

use serde_json::Value;

use super::Mistake;
use super::document::Document;

const MOST_ROUNDS: usize = 50;

/// These keys are never removed, because everything else in their section would then look wrong.
const KEPT: [&str; 4] = ["source", "sink", "type", "connection"];

pub(super) fn find_all<T>(
    document: &Document,
    build: impl Fn(&Document) -> Result<T, Vec<Mistake>>,
) -> Result<T, Vec<Mistake>> {
    let mut found = match build(document) {
        Ok(built) => return Ok(built),
        Err(found) => found,
    };
    let (mut trial, mut all) =
        (Trial { document: document.clone(), added: Vec::new(), gone: Vec::new() }, Vec::new());
    for _ in 0..MOST_ROUNDS {
        let new: Vec<_> = found
            .iter()
            .filter(|mistake| !all.contains(*mistake) && !trial.has_caused(mistake))
            .collect();
        all.extend(new.into_iter().cloned());
        let changes = found.iter().filter(|mistake| trial.get_round(mistake).is_some()).count();
        found = if changes > 0 { build(&trial.document).err().unwrap_or_default() } else { break };
    }
    all.sort_by_key(|mistake| (mistake.file != document.path, mistake.line));
    Err(all)
}

struct Trial {
    document: Document,
    added: Vec<Vec<String>>,
    /// The keys that were removed, and the keys that were suggested in their place.
    gone: Vec<String>,
}

fn quoted_after<'a>(message: &'a str, words: &str) -> Option<&'a str> {
    message.split_once(words)?.1.split('`').next()
}

fn missing_key(mistake: &Mistake) -> Option<&str> {
    quoted_after(&mistake.message, "the key `")
        .filter(|_| mistake.message.ends_with("is required; add it"))
}

impl Trial {
    fn has_caused(&self, mistake: &Mistake) -> bool {
        let quotes = mistake.message.split('`').skip(1).step_by(2);
        let mut words =
            quotes.flat_map(|quote| quote.split(|c: char| !c.is_alphanumeric() && c != '_'));
        self.added.iter().any(|path| mistake.keys.starts_with(path))
            || !mistake.message.contains("unknown ")
                && words.any(|word| self.gone.iter().any(|key| key == word))
    }

    /// Changes the document so that the next build gets past `diagnostic`. Returns `None` if that
    /// is not possible.
    fn get_round(&mut self, mistake: &Mistake) -> Option<()> {
        if mistake.file != self.document.path
            || self.added.iter().any(|path| mistake.keys.starts_with(path))
        {
            return None;
        }
        if let Some(key) = missing_key(mistake) {
            // This placeholder is valid both as a name and as an address.
            self.at(&mistake.keys)?.as_object_mut()?.insert(key.into(), "x".into());
            self.added.push([&mistake.keys[..], &[key.into()]].concat());
            return Some(());
        }
        let (key, path) =
            mistake.keys.split_last().filter(|(key, _)| !KEPT.contains(&key.as_str()))?;
        self.at(path)?.as_object_mut()?.shift_remove(key)?;
        self.gone.extend(
            [Some(&**key), quoted_after(&mistake.message, "did you mean `")]
                .into_iter()
                .flatten()
                .map(Into::into),
        );
        Some(())
    }

    fn at(&mut self, path: &[String]) -> Option<&mut Value> {
        path.iter().try_fold(&mut self.document.tree, |value, key| match value {
            Value::Array(items) => items.get_mut(key.parse::<usize>().ok()?),
            other => other.get_mut(key),
        })
    }
}
