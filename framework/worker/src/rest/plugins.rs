//! The routes that present the registered types as Kafka Connect's plugins. Their keys come from
//! their schemas.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use axum::extract::{Path, RawQuery, State};
use serde_json::{Value, json};
use shardgate_api::config::ConfigError;
use shardgate_api::connect::ConnectClass;
use shardgate_api::{Registry, Role};

use super::connectors::{applied, read_config};
use super::flat::{Config, Unflattened};
use super::reply::{ApiError, Body, Reply, parameter, quoted, reply};
use super::{Api, VERSION};
use crate::cluster::Node;
use crate::cluster::catalog::ManagedBy;

const ROLES: [Role; 4] = [Role::Source, Role::Sink, Role::Transform, Role::Predicate];

/// The keys that every connector has: name, type, default and description.
const COMMON: [(&str, &str, Option<&str>, &str); 9] = [
    ("name", "STRING", None, "The pipeline's name. Its checkpoints are stored under it."),
    (
        "connector.class",
        "STRING",
        None,
        "The source or the sink. The other side is Kafka, unless the config gives its type.",
    ),
    ("tasks.max", "INT", Some("1"), "The number of tasks, from 1 to 256."),
    ("transforms", "LIST", Some(""), "Aliases of the transforms, in order."),
    ("predicates", "LIST", Some(""), "Aliases of the predicates that transforms use."),
    (
        "commit.interval",
        "STRING",
        Some(""),
        "How long a transaction stays open. Default: the sink's.",
    ),
    (
        "errors.dead_letter_topic",
        "STRING",
        Some(""),
        "The topic for rejected records. Without it, a rejected record stops its task.",
    ),
    (
        "errors.max_rate",
        "STRING",
        Some("100%"),
        "The share of recent records that may be rejected.",
    ),
    (
        "state_limit",
        "STRING",
        Some("256MiB"),
        "The most memory for the transforms' state in each task.",
    ),
];

fn word(role: Role) -> &'static str {
    match role {
        Role::Source => "source",
        Role::Sink => "sink",
        Role::Predicate => "predicate",
        _ => "transformation",
    }
}

/// The class name of a type: such as `KinesisSource` for a connector, or `MaskField` for a
/// transform or predicate.
pub(super) fn class(role: Role, name: &str) -> String {
    let suffix = matches!(role, Role::Source | Role::Sink).then(|| word(role));
    let words = name.split('_').chain(suffix).filter(|word| !word.is_empty());
    words
        .flat_map(|word| {
            word.chars().take(1).map(|first| first.to_ascii_uppercase()).chain(word.chars().skip(1))
        })
        .collect()
}

/// Finds the Kafka Connect class that a connector replaces, by its full name or else by its own name.
pub(super) fn connect_class(
    given: &str,
    registry: &Registry,
) -> Option<(Role, &'static str, &'static ConnectClass)> {
    let given = given.trim();
    let is_named = |class: &ConnectClass| {
        class.name == given
            || class
                .name
                .rsplit('.')
                .next()
                .is_some_and(|own| own == given || own.strip_suffix("Connector") == Some(given))
    };
    registry.connect_classes().find(|(.., class)| is_named(class))
}

/// Finds a type by its name or class name. `given` may have any Java package and the suffix
/// `Connector`.
pub(super) fn find(
    given: &str,
    roles: &[Role],
    registry: &Registry,
) -> Option<(Role, &'static str)> {
    if let Some((role, name, _)) =
        connect_class(given, registry).filter(|(role, ..)| roles.contains(role))
    {
        return Some((role, name));
    }
    let letters = |name: &str| name.replace('_', "").to_lowercase();
    let given = letters(given.trim().rsplit('.').next()?.split('$').next()?);
    let given = given.strip_suffix("connector").unwrap_or(&given);
    registry.types().find(|(role, name)| {
        roles.contains(role)
            && [letters(name), letters(&class(*role, name))].iter().any(|known| known == given)
    })
}

pub(super) fn connector_classes(registry: &Registry) -> String {
    let connectors = registry.types().filter(|(role, _)| ROLES[..2].contains(role));
    connectors.map(|(role, name)| class(role, name)).collect::<Vec<_>>().join(", ")
}

/// Whether any type has a [`Secret`](shardgate_api::config::Secret) under a key with the same last
/// part as `key`.
pub(super) fn is_secret(key: &str, registry: &Registry) -> bool {
    static NAMES: OnceLock<BTreeSet<String>> = OnceLock::new();
    let last = |key: &str| key.rsplit('.').next().unwrap_or(key).to_owned();
    let names = NAMES.get_or_init(|| {
        let all = registry.types().flat_map(|(role, name)| definitions(role, name, registry));
        all.filter(|each| each["type"] == "PASSWORD")
            .filter_map(|each| each["name"].as_str().map(last))
            .collect()
    });
    names.contains(&last(key))
}

fn definition(
    name: &str,
    kind: &str,
    required: bool,
    default: Option<&str>,
    meaning: &str,
    group: &str,
) -> Value {
    json!({
        "name": name, "type": kind, "required": required, "default_value": default,
        "importance": if required { "HIGH" } else { "MEDIUM" }, "documentation": meaning,
        "group": group, "width": "NONE", "display_name": name, "dependents": [], "order_in_group": -1,
        // The name of `order_in_group` for clients of Kafka Connect before 4.1.
        "order": -1,
    })
}

fn definitions(role: Role, name: &str, registry: &Registry) -> Vec<Value> {
    let prefix =
        if ROLES[..2].contains(&role) { format!("{}.", word(role)) } else { String::new() };
    let mut found = Vec::new();
    if role == Role::Sink {
        // Kafka Connect's clients look for these two keys in a sink's form.
        found.push(definition("topics", "LIST", false, Some(""), "The topics to read.", "Common"));
        found.push(definition(
            "topics.regex",
            "STRING",
            false,
            Some(""),
            "A regular expression for the topics to read.",
            "Common",
        ));
    }
    describe(
        &registry.schema(role, name).unwrap_or_default(),
        &prefix,
        true,
        &class(role, name),
        &mut found,
    );
    found
}

/// The schema itself, and all its alternatives.
fn forms(schema: &Value) -> Vec<&Value> {
    let alternatives =
        ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    [schema].into_iter().chain(alternatives.flat_map(forms)).collect()
}

fn describe(schema: &Value, prefix: &str, is_needed: bool, group: &str, found: &mut Vec<Value>) {
    for form in forms(schema) {
        for (key, field) in form["properties"].as_object().into_iter().flatten() {
            let name = format!("{prefix}{key}");
            // `brokers` is optional, because it defaults to the cluster's Kafka.
            let required = is_needed
                && key != "brokers"
                && form["required"].as_array().is_some_and(|keys| keys.contains(&json!(key)));
            let has = |kind: &str| {
                forms(field).iter().any(|form| {
                    form["format"] == kind || form["type"] == kind || form["type"][0] == kind
                })
            };
            let kinds = [
                ("password", "PASSWORD"),
                ("string", "STRING"),
                ("array", "LIST"),
                ("boolean", "BOOLEAN"),
                ("integer", "INT"),
            ];
            if let Some((_, kind)) = kinds.into_iter().find(|(kind, _)| has(kind)) {
                let default = field
                    .get("default")
                    .filter(|value| value.is_string() || value.is_boolean() || value.is_number());
                let default = default
                    .map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
                let meaning = field["description"].as_str().unwrap_or_default().replace('\n', " ");
                found.push(definition(&name, kind, required, default.as_deref(), &meaning, group));
            }
            describe(field, &format!("{name}."), required, group, found);
        }
    }
}

pub(super) async fn list(State(node): State<Arc<Node>>, query: RawQuery) -> Reply {
    let roles =
        if parameter(&query, "connectorsOnly") == ["false"] { &ROLES[..] } else { &ROLES[..2] };
    let types = node.registry.types().filter(|(role, _)| roles.contains(role));
    reply(200, types.map(|(role, name)| json!({ "class": class(role, name), "type": word(role), "version": VERSION })).collect())
}

pub(super) async fn config(State(node): State<Arc<Node>>, Path(class): Path<String>) -> Reply {
    let found = find(&class, &ROLES, &node.registry);
    let (role, name) =
        found.ok_or_else(|| ApiError::new(404, format!("Unknown plugin {}.", quoted(&class))))?;
    reply(200, definitions(role, name, &node.registry).into())
}

pub(super) async fn validate(api: Api, Path(given): Path<String>, Body(body): Body) -> Reply {
    let registry = &api.node.registry;
    let mut config = applied(Config::new(), read_config(&body)?);
    let (role, name) = find(&given, &ROLES[..2], registry).ok_or_else(|| {
        ApiError::new(
            400,
            format!(
                "There is no connector {}; use one of: {}",
                quoted(&given),
                connector_classes(registry)
            ),
        )
    })?;
    if find(config.entry("connector.class".into()).or_insert(given), &ROLES[..2], registry)
        != Some((role, name))
    {
        return Err(ApiError::new(
            400,
            format!(
                "The config's `connector.class` does not match the path's, {}",
                class(role, name)
            ),
        ));
    }
    let notes = Unflattened::new(&config, registry).notes;
    let (shown, stored) = (
        api.shown(config.clone(), ManagedBy::Api),
        config.get("name").and_then(|name| api.cluster.catalog.definition(name)),
    );
    let mut diagnostics = api.unmask(&mut config, stored.as_ref());
    if !config.contains_key("name") {
        diagnostics.push(("name".into(), ConfigError::missing("name").to_string()));
        config.insert("name".into(), "unnamed".into());
    }
    diagnostics.extend(api.check(config).await.err().into_iter().flatten());

    let common = COMMON.map(|(name, kind, default, meaning)| {
        definition(name, kind, default.is_none(), default, meaning, "Common")
    });
    let other = if role == Role::Source { Role::Sink } else { Role::Source };
    let mut all =
        [common.into(), definitions(role, name, registry), definitions(other, "kafka", registry)]
            .concat();
    for key in shown.keys().chain(diagnostics.iter().map(|(key, _)| key)).collect::<BTreeSet<_>>() {
        if !all.iter().take(500).any(|each| each["name"] == **key) {
            let note = notes.iter().find(|(noted, _)| noted == key).map_or("", |(_, note)| note);
            all.push(definition(key, "STRING", false, None, note, "Other"));
        }
    }
    let mut groups: Vec<_> = all.iter().map(|each| each["group"].clone()).collect();
    let mut seen = BTreeSet::new();
    groups.retain(|group| seen.insert(group.to_string()));
    let configs = all.into_iter().map(|definition| {
        let key = definition["name"].as_str().unwrap_or_default();
        let errors: Vec<_> = diagnostics.iter().filter(|(at, _)| at == key).map(|(_, message)| message).collect();
        let value = shown.get(key).map_or_else(|| definition["default_value"].clone(), |value| json!(value));
        json!({ "definition": definition, "value": { "name": key, "value": value, "recommended_values": [], "errors": errors, "visible": true } })
    });
    reply(
        200,
        json!({ "name": class(role, name), "error_count": diagnostics.len(), "groups": groups, "configs": configs.collect::<Value>() }),
    )
}
