//! `shardgate list`: describes the registered types and their keys, from their schemas.

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Registry, Result, Role};

use super::reference;
use crate::config::schema;
use crate::terminal::{print, table};

/// The role, the name and the schema of a type or a kind of file.
pub(super) type Entry = (&'static str, &'static str, Value);

#[derive(Args)]
pub(crate) struct Options {
    /// Shows the keys of this type, or of `pipeline` or `worker` files.
    #[arg(value_name = "TYPE")]
    name: Option<String>,
    /// Prints JSON, with each type's JSON Schema.
    #[arg(long)]
    json: bool,
    /// Prints all keys as a Markdown page.
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub(crate) fn run(options: &Options, registry: &Registry) -> Result<()> {
    let files =
        [("file", "pipeline", schema::of_pipeline()), ("file", "worker", schema::of_worker())];
    let types = registry.types().map(|(role, name)| {
        let kind = match role {
            Role::Source => "source",
            Role::Sink => "sink",
            Role::Transform => "transform",
            _ => "predicate",
        };
        (kind, name, registry.schema(role, name).unwrap_or_default())
    });
    let mut all: Vec<_> = files.into_iter().chain(types).collect();
    if let Some(wanted) = &options.name {
        let names: Vec<_> = all.iter().map(|(_, name, _)| *name).collect();
        all.retain(|(_, name, _)| {
            name.replace('_', "").eq_ignore_ascii_case(&wanted.replace('_', ""))
        });
        all.first().ok_or_else(|| Error::reject(ConfigError::unknown("type", wanted, &names)))?;
    }
    if options.json {
        print(Value::from_iter(
            all.iter().map(
                |(role, name, schema)| json!({ "role": role, "type": name, "schema": schema }),
            ),
        ));
    } else if options.markdown {
        print(reference::page(&all));
    } else if options.name.is_some() {
        for (role, name, schema) in &all {
            print(format_args!("{role} {name}: {}\n", description(schema)));
            let rows = rows("", schema, &|_, _, _| None);
            rows.iter().for_each(|(key, meaning)| print(format_args!("  {key}\n      {meaning}")));
            print("");
        }
    } else {
        let rows = all.iter().map(|(role, name, schema)| {
            vec![role.to_string(), name.to_string(), description(schema)]
        });
        print(table(&rows.collect::<Vec<_>>()));
    }
    Ok(())
}

pub(super) fn description(schema: &Value) -> String {
    schema["description"]
        .as_str()
        .unwrap_or_default()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

/// The schema and its alternatives.
fn forms(schema: &Value) -> Vec<&Value> {
    let choices =
        ["anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
    [schema].into_iter().chain(choices.flat_map(forms)).collect()
}

/// The keys of a map, each with its schema and whether it is required.
pub(super) fn keys(schema: &Value) -> Vec<(&str, &Value, bool)> {
    let Some(map) = forms(schema).into_iter().find(|form| form["properties"].is_object()) else {
        return Vec::new();
    };
    let is_required = |key: &str| {
        map["required"].as_array().is_some_and(|all| all.iter().any(|each| each == key))
    };
    map["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, schema)| (&**key, schema, is_required(key)))
        .collect()
}

/// The default that the key's description states, or else the default in the schema.
pub(super) fn default(schema: &Value) -> Option<String> {
    match (description(schema).split_once("Default: "), &schema["default"]) {
        (Some((_, stated)), _) => Some(stated.strip_suffix('.').unwrap_or(stated).to_owned()),
        (None, Value::String(name)) if !name.is_empty() => Some(format!("`{name}`")),
        (None, value @ (Value::Bool(_) | Value::Number(_))) => Some(format!("`{value}`")),
        _ => None,
    }
}

/// A key's description, its allowed values and its default.
pub(super) fn meaning(schema: &Value) -> String {
    let mut sentences = vec![description(schema).split("Default: ").take(1).collect::<String>()];
    for form in forms(schema) {
        let names = form["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let names: Vec<_> = names.map(|name| format!("`{name}`")).collect();
        sentences.extend((!names.is_empty()).then(|| format!("One of {}.", names.join(", "))));
        sentences
            .extend(form["const"].as_str().map(|name| format!("`{name}`: {}", description(form))));
    }
    sentences.extend(default(schema).map(|default| format!("Default: {default}.")));
    sentences.join(" ").split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The schema that holds a key's nested keys, and whether the key takes a list of such blocks.
pub(super) fn block_of(schema: &Value) -> (&Value, bool) {
    let items = forms(schema).into_iter().find_map(|form| form.get("items"));
    (items.unwrap_or(schema), items.is_some())
}

/// Given a map's schema, one of its keys and that key's schema, returns a link if the key's nested
/// keys are explained elsewhere.
type FindLink<'a> = &'a dyn Fn(&Value, &str, &Value) -> Option<String>;

/// The path and the meaning of each key of `parent`, each followed by its nested keys.
pub(super) fn rows(prefix: &str, parent: &Value, find_link: FindLink<'_>) -> Vec<(String, String)> {
    let mut all = Vec::new();
    for (key, schema, is_required) in keys(parent) {
        let path = format!("{prefix}{key}");
        let meaning = format!("{}{}", if is_required { "Required. " } else { "" }, meaning(schema));
        if let Some(link) = find_link(parent, key, schema) {
            all.push((path, format!("{meaning} See {link}.")));
            continue;
        }
        let (block, is_list) = block_of(schema);
        let nested = rows(&format!("{path}{}.", if is_list { "[]" } else { "" }), block, find_link);
        all.push((path, meaning));
        all.extend(nested);
    }
    all
}
