//! Parses YAML into a tree whose scalars are all strings. This is the only module that uses
//! `serde_yaml`.

use serde::Deserialize;
use serde_json::Value;
use serde_yaml::Value as Yaml;

use super::outline::{Outline, ParseError};

/// Returns each non-empty document of `text`, with its outline.
pub(super) fn parse(text: &str) -> Result<Vec<(Value, Outline)>, ParseError> {
    let parse_error = |error: serde_yaml::Error| {
        (error.location().map(|at| at.line()), format!("invalid YAML: {error}"))
    };
    let mut documents = Vec::new();
    for (outline, document) in
        Outline::parse(text)?.into_iter().zip(serde_yaml::Deserializer::from_str(text))
    {
        let mut yaml = Yaml::deserialize(document).map_err(parse_error)?;
        yaml.apply_merge().map_err(parse_error)?;
        if !yaml.is_null() {
            documents.push((to_tree(yaml, Some(&outline))?, outline));
        }
    }
    Ok(documents)
}

fn to_tree(yaml: Yaml, outline: Option<&Outline>) -> Result<Value, ParseError> {
    let child = |key: &str| outline.and_then(|outline| outline.child(key));
    let line = outline.map(|outline| outline.line);
    // `stream: 1.10` names the stream "1.10", not "1.1".
    let as_written =
        |parsed: String| outline.and_then(|outline| outline.text.clone()).unwrap_or(parsed).into();
    Ok(match yaml {
        Yaml::Null => Value::Null,
        Yaml::Bool(flag) => as_written(flag.to_string()),
        Yaml::Number(number) => as_written(number.to_string()),
        Yaml::String(text) => text.into(),
        Yaml::Sequence(items) => {
            let items = items
                .into_iter()
                .enumerate()
                .map(|(index, item)| to_tree(item, child(&index.to_string())));
            items.collect::<Result<_, _>>()?
        }
        Yaml::Mapping(entries) => {
            let entry = |(key, value)| match to_tree(key, None)? {
                Value::String(key) => to_tree(value, child(&key)).map(|value| (key, value)),
                _ => Err((line, "a key must be a name".to_owned())),
            };
            Value::Object(entries.into_iter().map(entry).collect::<Result<_, _>>()?)
        }
        Yaml::Tagged(_) => {
            return Err((
                line,
                "YAML tags are not supported; quote a value that starts with `!`".into(),
            ));
        }
    })
}
