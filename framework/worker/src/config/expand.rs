//! Expands `${VAR}`, `${file:PATH}`, `${secretsmanager:ID}` and the other references inside values.

use std::path::Path;

use serde_json::Value;
use shardgate_api::config::ConfigError;
use shardgate_aws::SecretStore;

use super::stored_secrets;

/// Limit on the total size of all expanded references in one tree.
const MAX_BYTES: usize = 4 << 20;

/// The count is limited because each reference may read a file.
const MAX_REFERENCES: usize = 2000;

/// Looks up an environment variable.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Returns the value of a reference. Its arguments are the path of the key and the text inside
/// `${...}`.
type Resolver<'a> = &'a mut dyn FnMut(&[String], &str) -> Result<String, String>;

/// Replaces every reference in `tree`, and returns the errors. A result is never expanded again.
pub(crate) fn expand(tree: &mut Value, resolver: Resolver<'_>) -> Vec<ConfigError> {
    let (mut errors, mut bytes, mut count) = (Vec::new(), 0, 0);
    each_text(tree, &mut Vec::new(), &mut |path, text| {
        if bytes > MAX_BYTES || count > MAX_REFERENCES {
            return;
        }
        let expanded = expand_text(text, &mut |reference| {
            count += 1;
            if count > MAX_REFERENCES {
                return Err(format!("there are more than {MAX_REFERENCES} `${{...}}`"));
            }
            let value = resolver(path, reference)?;
            bytes += value.len();
            (bytes <= MAX_BYTES)
                .then_some(value)
                .ok_or("all `${...}` together expand to more than 4MiB".into())
        });
        match expanded {
            Ok(expanded) => *text = expanded,
            Err(message) => errors.push(ConfigError::new(message).moved_to(path.to_vec())),
        }
    });
    errors
}

/// Visits every string in `tree` with its path, which starts with `path`.
pub(crate) fn each_text(
    tree: &mut Value,
    path: &mut Vec<String>,
    visit: &mut dyn FnMut(&[String], &mut String),
) {
    let children: Vec<_> = match tree {
        Value::String(text) => return visit(path, text),
        Value::Array(items) => {
            items.iter_mut().enumerate().map(|(i, item)| (i.to_string(), item)).collect()
        }
        Value::Object(keys) => keys.iter_mut().map(|(key, value)| (key.clone(), value)).collect(),
        _ => return,
    };
    for (key, child) in children {
        path.push(key);
        each_text(child, path, visit);
        path.pop();
    }
}

fn expand_text(
    mut text: &str,
    resolve: &mut dyn FnMut(&str) -> Result<String, String>,
) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (reference, rest) =
            after.split_once('}').ok_or("a `${` is never closed; write `$${` for a literal one")?;
        expanded.push_str(&resolve(reference)?);
        text = rest;
    }
    Ok(expanded + text)
}

/// The parsed text inside a `${...}`.
pub(crate) enum Reference<'a> {
    /// The variable's name and its default.
    Variable(&'a str, Option<&'a str>),
    /// The file's path, and optionally a key in it.
    File(&'a str, Option<&'a str>),
    /// A secret's name or ARN, and optionally a key in its JSON.
    Stored(SecretStore, &'a str, Option<&'a str>),
}

impl<'a> Reference<'a> {
    pub(crate) fn parse(reference: &'a str) -> Result<Self, String> {
        if reference.contains("${") {
            return Err("one `${...}` cannot hold another".into());
        }
        let parts =
            |text: &'a str, mark| text.split_once(mark).map_or((text, None), |(a, b)| (a, Some(b)));
        if let Some((path, key)) = reference.strip_prefix("file:").map(|rest| parts(rest, ":")) {
            return Ok(Self::File(path, key));
        }
        if let Some(rest) = reference.strip_prefix("secretsmanager:").filter(|rest| is_id(rest)) {
            // An ARN has six colons of its own.
            let colon = rest.match_indices(':').nth(if rest.starts_with("arn:") { 6 } else { 0 });
            let (id, key) =
                colon.map_or((rest, None), |(at, _)| (&rest[..at], Some(&rest[at + 1..])));
            return Ok(Self::Stored(SecretStore::SecretsManager, id, key));
        }
        if let Some(name) = reference.strip_prefix("ssm:").filter(|rest| is_id(rest)) {
            return Ok(Self::Stored(SecretStore::ParameterStore, name, None));
        }
        let (name, default) = parts(reference, ":-");
        let name = name.strip_prefix("env:").unwrap_or(name);
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err("expected `${VAR}`, `${VAR:-default}`, `${file:PATH}`, `${secretsmanager:ID}` or `${ssm:NAME}`; write `$${` for a literal `${`".into());
        }
        Ok(Self::Variable(name, default))
    }
}

/// `${ssm:-x}` is a variable with a default.
fn is_id(text: &str) -> bool {
    !text.is_empty() && !text.starts_with('-')
}

/// A digest of the current values of all references in `tree`. `None` if one cannot be resolved.
pub(crate) fn digest_of_values(tree: &Value, folder: &Path) -> Option<String> {
    let mut tree = tree.clone();
    let errors = expand(&mut tree, &mut |_, reference| look_up(reference, folder));
    errors.is_empty().then(|| super::pipeline::sha256_hex(&tree))
}

/// Selects a top-level field of a JSON object. An error completes the phrase "the file ...", and
/// quotes nothing of `text`.
fn json_field(text: &str, key: &str) -> Result<String, String> {
    let Ok(Value::Object(mut fields)) = serde_json::from_str(text) else {
        return Err(format!("is not a JSON object, so it has no key {key:?}"));
    };
    match fields.remove(key) {
        None | Some(Value::Null) => Err(format!("has no key {key:?}")),
        Some(Value::String(text)) => Ok(text),
        Some(other) => Ok(other.to_string()),
    }
}

/// Resolves a reference from this process's environment and files, or from AWS. Paths are relative
/// to `folder`. It can block.
pub(crate) fn look_up(reference: &str, folder: &Path) -> Result<String, String> {
    resolve(reference, &|name| std::env::var(name).ok(), folder)
}

fn resolve(reference: &str, environment: Environment<'_>, folder: &Path) -> Result<String, String> {
    let (name, default) = match Reference::parse(reference)? {
        Reference::Variable(name, default) => (name, default),
        Reference::Stored(store, id, key) => {
            let value =
                stored_secrets::read(store, id).map_err(|cause| format!("cannot be read: {cause}"));
            let value =
                value.and_then(|text| key.map_or(Ok(text.clone()), |key| json_field(&text, key)));
            return value.map_err(|cause| format!("the secret {}:{id} {cause}", store.name()));
        }
        Reference::File(path, key) => {
            let text = super::text::read(&folder.join(path))
                .map_err(|reason| format!("the file {path:?} {reason}"))?;
            let Some(key) = key else { return Ok(text.trim_end_matches(['\r', '\n']).to_owned()) };
            if text.trim_start().starts_with('{') {
                return json_field(&text, key)
                    .map_err(|cause| format!("the file {path:?} {cause}"));
            }
            let line = text
                .lines()
                .filter_map(|line| line.split_once('='))
                .rfind(|(name, _)| name.trim() == key);
            return line
                .map(|(_, value)| value.trim_start().to_owned())
                .ok_or(format!("the file {path:?} has no key {key:?}"));
        }
    };
    match (environment(name), default) {
        (Some(value), Some(default)) if value.is_empty() => Ok(default.to_owned()),
        (Some(value), _) => Ok(value),
        (None, Some(default)) => Ok(default.to_owned()),
        (None, None) => Err(format!(
            "the variable {name} is not set. Set it, or write `${{{name}:-default}}`, or \
                 `$${{{name}}}` for the literal text"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String, String> {
        let environment = |name: &str| match name {
            "A" => Some("a: [${B}]".to_owned()),
            "EMPTY" => Some(String::new()),
            _ => None,
        };
        expand_text(text, &mut |reference| {
            resolve(reference, &environment, Path::new(env!("CARGO_MANIFEST_DIR")))
        })
    }

    #[test]
    fn a_result_is_neither_parsed_nor_expanded_again() {
        assert_eq!(expanded("<${A}>").unwrap(), "<a: [${B}]>");
    }

    #[test]
    fn a_default_stands_in_for_an_unset_or_empty_variable() {
        assert_eq!(expanded("${B:-h:9092},${EMPTY:-x},${EMPTY},${B:-}").unwrap(), "h:9092,x,,");
    }

    #[test]
    fn a_doubled_dollar_is_a_literal() {
        assert_eq!(expanded("$${A} $A $$ ${EMPTY}").unwrap(), "${A} $A $$ ");
    }

    #[test]
    fn a_file_is_found_from_the_folder_and_loses_its_last_line_break() {
        let text = expanded("${file:Cargo.toml}").unwrap();
        assert!(text.starts_with("[package]\n") && !text.ends_with('\n'));
    }

    #[test]
    fn kafka_connect_s_providers_work() {
        assert_eq!(
            expanded("${env:A} ${file:Cargo.toml:name}").unwrap(),
            "a: [${B}] \"shardgate-worker\""
        );
    }

    #[test]
    fn a_secret_s_key_follows_its_name_or_its_arn() {
        let arn = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:db-AbCdEf";
        for id in ["prod/db", arn] {
            for (suffix, expected) in [("", None), (":a:b", Some("a:b"))] {
                let text = format!("secretsmanager:{id}{suffix}");
                let parsed = Reference::parse(&text);
                assert!(
                    matches!(parsed, Ok(Reference::Stored(_, found, key)) if (found, key) == (id, expected))
                );
            }
        }
    }

    #[test]
    fn a_json_key_gives_text_or_a_number_and_an_error_shows_no_value() {
        let json = r#"{"password":"hunter2","port":5432}"#;
        assert_eq!(
            ["password", "port"].map(|key| json_field(json, key).unwrap()),
            ["hunter2", "5432"]
        );
        for text in [json, "hunter2", r#"{"a":hunter2}"#] {
            let error = json_field(text, "user").unwrap_err();
            assert!(error.contains("user") && !error.contains("hunter"), "{error}");
        }
    }

    #[test]
    fn each_wrong_reference_names_its_cause() {
        for (text, cause) in [
            ("${B}", "B is not set"),
            ("${A", "never closed"),
            ("${}", "expected"),
            ("${B:-${A}}", "cannot hold another"),
            ("${file:missing}", "\"missing\" cannot be read"),
        ] {
            assert!(expanded(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
