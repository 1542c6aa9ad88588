//! Keeps a definition from the REST API away from the worker's files, variables and credentials.
//!
//! Every worker checks this policy against its own worker file each time it builds such a
//! definition.

use std::path::{Component, Path};

use serde_json::Value;

use super::expand::{Reference, each_text, expand};
use super::{Diagnostic, TOKEN_VARIABLE, WorkerFile, is_kafka};

const SECTIONS: [&str; 3] = ["source", "sink", "checkpoints"];

pub(crate) fn check(tree: &Value, worker: &WorkerFile) -> Result<(), Vec<Diagnostic>> {
    let references = expand(&mut tree.clone(), &mut |path, reference| {
        check_reference(path, reference, worker).map(|()| String::new())
    });
    let mut diagnostics: Vec<_> = references.iter().map(Diagnostic::of).collect();
    each_text(&mut tree.clone(), &mut Vec::new(), &mut |path, text| {
        diagnostics.extend(
            check_key(tree, path, text, worker)
                .err()
                .map(|message| Diagnostic::at(path.to_vec(), message)),
        );
    });
    if diagnostics.is_empty() { Ok(()) } else { Err(diagnostics) }
}

fn check_reference(path: &[String], reference: &str, worker: &WorkerFile) -> Result<(), String> {
    // Under any other key, the value could end up in records or in a topic's name.
    let is_harmless = matches!(path, [side, key, ..] if SECTIONS.contains(&&**side) && !["topic", "topic_config", "type", "path", "table", "index", "id_field", "columns", "partition_by", "properties", "group_id", "parquet"].contains(&&**key));
    let is_of_registry = matches!(path, [first, second, key, ..] if key == "registry" && (first == "transforms" || second == "parquet"));
    if !is_harmless && !is_of_registry {
        return Err("through the API, `${...}` works only in the keys that connect a source, a sink or a schema registry; write `$${` for a literal `${`".into());
    }
    match Reference::parse(reference)? {
        Reference::File(file, _) => check_file(file, worker),
        Reference::Stored(store, id, _) => {
            let name = format!("{}:{id}", store.name());
            is_listed(&name, &worker.api.allowed_secrets).then_some(()).ok_or(format!(
                "the secret {name} is not in the worker file's `api.allowed_secrets`"
            ))
        }
        Reference::Variable(name, _) => {
            let is_allowed =
                name != TOKEN_VARIABLE && is_listed(name, &worker.api.allowed_variables);
            is_allowed.then_some(()).ok_or(format!(
                "the variable {name} is not in the worker file's `api.allowed_variables`"
            ))
        }
    }
}

/// An entry of `list` that ends in `*` stands for every name with that prefix.
fn is_listed(name: &str, list: &[String]) -> bool {
    list.iter().any(|entry| {
        entry.strip_suffix('*').map_or(entry == name, |prefix| name.starts_with(prefix))
    })
}

/// The result does not reveal whether a file outside the allowed paths exists.
fn check_file(file: &str, worker: &WorkerFile) -> Result<(), String> {
    let path = worker.folder().join(file);
    let is_plain = !file.contains("${")
        && !Path::new(file).components().any(|part| part == Component::ParentDir);
    let is_within = |allowed: &Path| {
        let real = |path: &Path| path.canonicalize().ok();
        // A symlink must not lead outside. A missing file is reported later, when it is read.
        path.starts_with(allowed)
            && (allowed == path
                || real(&path).is_none_or(|path| {
                    real(allowed).is_some_and(|allowed| path.starts_with(allowed))
                }))
    };
    let is_allowed = is_plain && worker.api.allowed_files.iter().any(|allowed| is_within(allowed));
    is_allowed
        .then_some(())
        .ok_or("the file is not under the worker file's `api.allowed_files`".into())
}

fn check_key(tree: &Value, path: &[String], text: &str, worker: &WorkerFile) -> Result<(), String> {
    let [side, key, rest @ ..] = path else { return Ok(()) };
    if !SECTIONS.contains(&&**side) {
        return Ok(());
    }
    let (section, last) = (&tree[side], rest.last().unwrap_or(key).to_lowercase());
    let is_property = key == "properties";
    let is_security = is_property
        && ["ssl.", "sasl.", "security.", "https."].iter().any(|part| last.contains(part));
    if is_property
        && [".location", ".cmd", ".keytab", ".providers", ".paths"]
            .iter()
            .any(|end| last.ends_with(end))
    {
        return Err(
            "a property that names a file cannot be set through the API; use `tls` or `auth`"
                .into(),
        );
    }
    let borrows = section.get("connection").is_some()
        || is_kafka(section) && section.get("brokers").is_none();
    let redirects =
        ["brokers", "tls", "auth", "url"].contains(&&**key) || last == "endpoint" || is_security;
    if borrows && redirects {
        return Err("through the API this cannot be combined with one of the worker's connections, whose credentials it could send elsewhere. Give all keys of the connection, `brokers` included, or none".into());
    }
    // Other paths are checked by `Context::path` or `Context::file`.
    if !is_property && key != "parquet" && last.ends_with("_file") {
        check_file(text, worker)
    } else {
        Ok(())
    }
}
