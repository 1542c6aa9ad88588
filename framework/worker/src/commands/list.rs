//! `shardgate list`, which also makes the reference page.

use std::collections::BTreeMap;

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Registry, Result, Role};

use crate::files::schema;
use crate::terminal::{print, table};

#[derive(Args)]
pub(crate) struct Options {
    /// Shows the keys of this type, or of `pipeline` or `worker` files.
    #[arg(value_name = "TYPE")]
    name: Option<String>,
    /// Prints JSON, with each type's JSON Schema.
    #[arg(long)]
    json: bool,
    /// Prints all keys as a page of Markdown.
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
        print(page(&all));
    } else if options.name.is_some() {
        for (role, name, schema) in &all {
            print(format_args!("{role} {name}: {}\n", description(schema)));
            let rows = rows("", schema, "", &mut BTreeMap::new());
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

fn page(all: &[(&str, &str, Value)]) -> String {
    let mut page = "# Reference\n\nEvery key of every file. `shardgate list --markdown` makes this page from the structs that read them.\n\
        [Configuration](configuration.md) says how values are written. A dot stands for nesting, and `[]` for a list's items."
        .to_owned();
    let mut seen = BTreeMap::new();
    for (role, name, schema) in all {
        let title = format!("`{name}` {role}");
        page += &format!("\n\n## {title}\n\n{}", description(schema));
        let rows = rows("", schema, &title, &mut seen);
        page += if rows.is_empty() { "" } else { "\n\n| Key | Meaning |\n|---|---|" };
        page.extend(
            rows.iter()
                .map(|(key, meaning)| format!("\n| `{key}` | {} |", meaning.replace('|', "\\|"))),
        );
    }
    page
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

/// The default that the struct has, or else what the key's comment says of it.
pub(super) fn default(schema: &Value) -> Option<String> {
    match (description(schema).split_once("Default: "), &schema["default"]) {
        (Some((_, told)), _) => Some(told.strip_suffix('.').unwrap_or(told).to_owned()),
        (None, Value::String(name)) if !name.is_empty() => Some(format!("`{name}`")),
        (None, value @ (Value::Bool(_) | Value::Number(_))) => Some(format!("`{value}`")),
        _ => None,
    }
}

/// What a key is for, which values it takes, and its default.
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

/// Each key with its meaning. A map of keys that is among those `seen` is only pointed to.
fn rows(
    prefix: &str,
    schema: &Value,
    title: &str,
    seen: &mut BTreeMap<String, String>,
) -> Vec<(String, String)> {
    let mut all = Vec::new();
    for (key, schema, is_required) in keys(schema) {
        let mut meaning =
            format!("{}{}", if is_required { "Required. " } else { "" }, meaning(schema));
        let items = forms(schema).into_iter().find_map(|form| form.get("items"));
        let (inner, path) = (
            items.unwrap_or(schema),
            format!("{prefix}{key}{}", if items.is_some() { "[]" } else { "" }),
        );
        let shape: String = keys(inner)
            .iter()
            .map(|(key, schema, _)| format!("{key}{}", description(schema)))
            .collect();
        let below = match seen.get(&shape) {
            Some(first) if !shape.is_empty() && !title.is_empty() => {
                meaning += &format!(" Its keys are those of {first}.");
                Vec::new()
            }
            _ => {
                seen.insert(shape, format!("`{path}` in the {title}"));
                rows(&format!("{path}."), inner, title, seen)
            }
        };
        all.extend([(format!("{prefix}{key}"), meaning)].into_iter().chain(below));
    }
    all
}
