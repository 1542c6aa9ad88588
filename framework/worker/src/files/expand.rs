//! Expands `${VAR}`, `${VAR:-default}` and `${file:PATH}` inside values.

use std::path::Path;

use serde_json::Value;
use shardgate_api::config::ConfigError;

/// The longest that one value may become.
const MAX_BYTES: usize = 1 << 20;

/// Looks up an environment variable.
pub(super) type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Expands every value of `tree`, and returns what could not be. A result is never expanded again.
/// Relative paths start at `folder`.
pub(super) fn expand(
    tree: &mut Value,
    environment: Environment<'_>,
    folder: &Path,
) -> Vec<ConfigError> {
    let below = |key: String, value| {
        expand(value, environment, folder).into_iter().map(move |error| error.under(&key))
    };
    match tree {
        Value::String(text) => match expand_text(text, environment, folder) {
            Ok(expanded) => {
                *text = expanded;
                Vec::new()
            }
            Err(message) => vec![ConfigError::new(message)],
        },
        Value::Array(items) => {
            items.iter_mut().enumerate().flat_map(|(i, item)| below(i.to_string(), item)).collect()
        }
        Value::Object(keys) => {
            keys.iter_mut().flat_map(|(key, value)| below(key.clone(), value)).collect()
        }
        _ => Vec::new(),
    }
}

fn expand_text(
    mut text: &str,
    environment: Environment<'_>,
    folder: &Path,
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
        expanded.push_str(&resolve(reference, environment, folder)?);
        if expanded.len() > MAX_BYTES {
            return Err("expands to more than 1MiB".into());
        }
        text = rest;
    }
    Ok(expanded + text)
}

fn resolve(reference: &str, environment: Environment<'_>, folder: &Path) -> Result<String, String> {
    if reference.contains("${") {
        return Err("one `${...}` cannot hold another".into());
    }
    if let Some(path) = reference.strip_prefix("file:") {
        let text = super::text::read(&folder.join(path))
            .map_err(|reason| format!("the file {path:?} {reason}"))?;
        return Ok(text.trim_end_matches(['\r', '\n']).to_owned());
    }
    let (name, default) = reference
        .split_once(":-")
        .map_or((reference, None), |(name, default)| (name, Some(default)));
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err("expected `${VAR}`, `${VAR:-default}` or `${file:PATH}`; write `$${` for a literal `${`".into());
    }
    match (environment(name), default) {
        (Some(value), Some(default)) if value.is_empty() => Ok(default.to_owned()),
        (Some(value), _) => Ok(value),
        (None, Some(default)) => Ok(default.to_owned()),
        (None, None) => Err(format!(
            "the variable {name} is not set. Set it, or write `${{{name}:-default}}`, or \
                 `$${{{name}}}` for that very text"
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
        expand_text(text, &environment, Path::new(env!("CARGO_MANIFEST_DIR")))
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
