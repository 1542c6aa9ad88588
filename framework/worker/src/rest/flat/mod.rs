//! Converts between a pipeline's tree and Kafka Connect's flat config, including Connect's own key
//! names.

mod common;
mod converters;
mod steps;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use shardgate_api::connect::{ConnectClass, Setting, Translation};
use shardgate_api::{Registry, Role};

use self::common::DEAD_LETTERS;
use super::plugins;
use crate::config::expand::each_text;
use crate::config::{Diagnostic, is_kafka};

pub(crate) type Config = BTreeMap<String, String>;

const MAX_DEPTH: usize = 16;

/// The top-level keys of a pipeline file. With `connector.class`, any other key belongs to that
/// connector.
const SECTIONS: [&str; 13] = [
    "name",
    "renamed_from",
    "revision",
    "tasks",
    "source",
    "sink",
    "delivery",
    "commit",
    "errors",
    "checkpoints",
    "state_limit",
    "discard_state",
    "transforms",
];

/// Below these keys, a dot is part of a key's name and does not mean nesting.
const MAPS: [&str; 4] = ["properties", "topic_config", "headers", "columns"];

/// Redpanda Console's form sends this as `topics.regex` when it has no field for the topics.
const CONSOLE_PLACEHOLDER: &str = "__TOPICS_REGEX_PLACEHOLDER";

/// For these keys, Kafka Connect's -1 asks for the brokers' default.
const BROKER_DEFAULTS: [&str; 2] = ["sink.partitions", "sink.replication_factor"];

/// A pipeline's tree, built from a flat config.
pub(crate) struct Unflattened {
    pub tree: Value,
    /// For each path in the tree, the flat key that set it.
    keys: BTreeMap<Vec<String>, String>,
    /// Pairs of a flat key and an error message.
    pub diagnostics: Vec<(String, String)>,
    /// Pairs of a flat key and an explanation, mostly of why the key is ignored.
    pub notes: Vec<(String, String)>,
}

impl Unflattened {
    pub(crate) fn new(config: &Config, registry: &Registry) -> Self {
        let mut this = Self {
            tree: json!({}),
            keys: BTreeMap::new(),
            diagnostics: Vec::new(),
            notes: Vec::new(),
        };
        let mut translation = Translation::new(config);
        let side = config.get("connector.class").map(|class| {
            plugins::connect_class(class, registry)
                .inspect(|(.., class): &(_, _, &ConnectClass)| translation.apply(class));
            this.set_class(class, config, registry)
        });
        translation.apply_rules(common::RULES);
        for Setting { key, path, value, .. } in &translation.settings {
            if !(BROKER_DEFAULTS.contains(&&**path) && value.trim() == "-1") {
                this.set(key, split(path), value);
            }
        }
        for (key, value) in
            config.iter().filter(|(key, _)| !translation.handled.contains(key.as_str()))
        {
            this.set_other(key, value, side);
        }
        this.set_steps(
            config,
            &translation,
            side.unwrap_or_else(|| kind(&this.tree)) == "source",
            registry,
        );
        this.diagnostics.append(&mut translation.errors);
        this.notes.append(&mut translation.notes);
        this.set_tolerance(config);
        if !config.contains_key("transforms")
            && let Some(key) = config.keys().find(|key| key.starts_with("transforms."))
        {
            this.refuse(key, "has no effect unless its alias is listed in `transforms`");
        }
        make_lists(&mut this.tree);
        this
    }

    /// Sets a key that no table of rules has.
    fn set_other(&mut self, key: &str, value: &str, side: Option<&str>) {
        let is_step = ["transforms.", "predicates."].iter().any(|prefix| key.starts_with(prefix));
        let place = match key {
            "connector.class" | "transforms" | "predicates" | "errors.tolerance" => return,
            _ if is_step || converters::is_converter_key(key) => return,
            "topics" | "topics.regex" if ["", CONSOLE_PLACEHOLDER].contains(&value.trim()) => {
                return;
            }
            "topics" if is_kafka(&self.tree["source"]) => "source.topics".into(),
            "topics.regex" => "source.pattern".into(),
            "topic" | "topics" | "kafka.topic" if side != Some("sink") => "sink.topic".into(),
            "topics" => "source.topics".into(),
            "exactly.once.support" => {
                return match &*value.trim().to_lowercase() {
                    "required" => self.set(key, split("delivery"), "exactly_once"),
                    "requested" => {}
                    _ => self.refuse(key, "expected `requested` or `required`"),
                };
            }
            _ => match side.filter(|_| !SECTIONS.contains(&key.split('.').next().unwrap_or(key))) {
                Some(side) => format!("{side}.{key}"),
                None => key.to_owned(),
            },
        };
        self.set(key, split(&place), value);
    }

    /// All errors by their flat keys: those of the translation, and those that were `found` in the tree.
    pub(crate) fn errors(&self, found: &[Diagnostic]) -> Vec<(String, String)> {
        let is_refused = |key: &String| self.diagnostics.iter().any(|(refused, _)| refused == key);
        // Without a known class, the other keys have no meaning.
        let found = if is_refused(&"connector.class".into()) { &[] } else { found };
        let located = found.iter().flat_map(|diagnostic| self.locate(diagnostic));
        self.diagnostics
            .iter()
            .cloned()
            .chain(located.filter(|(key, _)| !is_refused(key)))
            .collect()
    }

    /// Converts an error in the tree to messages for the flat keys that it is about.
    fn locate(&self, diagnostic: &Diagnostic) -> Vec<(String, String)> {
        let place = diagnostic.keys.join(".");
        let message = diagnostic
            .message
            .strip_prefix(&format!("{}: ", place.escape_debug()))
            .unwrap_or(&diagnostic.message);
        if let Some(key) = self.keys.get(&diagnostic.keys) {
            return vec![(key.clone(), message.to_owned())];
        }
        // A flat key with dots has become a map, and the error is about that map.
        let below = self.keys.iter().filter(|(path, _)| path.starts_with(&diagnostic.keys));
        match below.map(|(_, key)| (key.clone(), message.to_owned())).collect::<Vec<_>>() {
            all if !all.is_empty() && diagnostic.is_unknown_key() => all,
            _ => vec![(place, message.to_owned())],
        }
    }

    fn refuse(&mut self, key: &str, message: &str) {
        self.diagnostics.push((key.to_owned(), message.to_owned()));
    }

    fn set(&mut self, key: &str, place: Vec<String>, value: &str) {
        if place.len() > MAX_DEPTH {
            return self.refuse(key, "has more than 16 parts");
        }
        let slot = place.iter().try_fold(&mut self.tree, |node, part| {
            if node.is_null() {
                *node = json!({});
            }
            Some(node.as_object_mut()?.entry(part).or_insert(Value::Null))
        });
        match slot {
            Some(slot)
                if slot.is_null()
                    || slot.as_str().is_some_and(|old| old.eq_ignore_ascii_case(value)) =>
            {
                *slot = value.into()
            }
            _ => return self.refuse(key, "another key sets this too, or a part of it; remove one"),
        }
        self.keys.insert(place, key.to_owned());
    }

    /// `connector.class` sets the type of the source or the sink. The other side is Kafka, unless
    /// the config gives its type.
    fn set_class(&mut self, class: &str, config: &Config, registry: &Registry) -> &'static str {
        let (side, other, name) = match plugins::find(class, &[Role::Source, Role::Sink], registry)
        {
            Some((Role::Source, name)) => ("source", "sink", name),
            Some((_, name)) => ("sink", "source", name),
            None => {
                self.refuse(
                    "connector.class",
                    &format!(
                        "no such connector; use one of: {}",
                        plugins::connector_classes(registry)
                    ),
                );
                return "source";
            }
        };
        self.set("connector.class", split(&format!("{side}.type")), name);
        if !config.contains_key(&format!("{other}.type")) {
            self.set("connector.class", split(&format!("{other}.type")), "kafka");
        }
        side
    }

    fn set_tolerance(&mut self, config: &Config) {
        const KEY: &str = "errors.tolerance";
        let has_dead_letter_queue = self.tree["errors"]
            .as_object()
            .is_some_and(|keys| keys.keys().any(|key| key.starts_with("dead_letter_")));
        let default = config.contains_key(DEAD_LETTERS).then(|| "none".to_owned());
        match config.get(KEY).map(|value| value.trim().to_lowercase()).or(default).as_deref() {
            Some("none") if has_dead_letter_queue && !config.contains_key("errors.max_rate") => {
                self.set(KEY, split("errors.max_rate"), "0%")
            }
            Some("all") if !has_dead_letter_queue => self.refuse(
                KEY,
                &format!("`all` needs `{DEAD_LETTERS}`, or for PostgreSQL `errors.dead_letter_table`: no record is skipped without a trace"),
            ),
            None | Some("none" | "all") => {}
            Some(_) => self.refuse(KEY, "expected `none` or `all`"),
        }
    }
}

fn split(mut key: &str) -> Vec<String> {
    let mut parts = Vec::new();
    while let Some((first, rest)) =
        key.split_once('.').filter(|_| parts.last().is_none_or(|last| !MAPS.contains(last)))
    {
        parts.push(first);
        key = rest;
    }
    parts.into_iter().chain([key]).map(str::to_owned).collect()
}

/// Converts each map whose keys count up from 0 to a list.
fn make_lists(tree: &mut Value) {
    let Value::Object(keys) = tree else { return };
    keys.values_mut().for_each(make_lists);
    let items: Option<Vec<_>> =
        (0..keys.len()).map(|index| keys.get(&index.to_string()).cloned()).collect();
    if let Some(items) = items.filter(|items| !items.is_empty()) {
        *tree = items.into();
    }
}

/// Converts a pipeline's tree to a flat config.
pub(crate) fn flatten(tree: &Value, registry: &Registry) -> Config {
    let (mut tree, mut config) = (tree.clone(), Config::new());
    let (mut aliases, mut transforms) = (Vec::<String>::new(), Map::new());
    for mut item in tree["transforms"].take().as_array().cloned().unwrap_or_default() {
        let id = item.as_object_mut().and_then(|keys| keys.shift_remove("id"));
        let kind = item["type"].as_str().unwrap_or_default();
        let kind = plugins::find(kind, &[Role::Transform], registry).map_or(kind, |(_, name)| name);
        let mut numbered =
            [kind.to_owned()].into_iter().chain((2..).map(|n| format!("{kind}-{n}")));
        let alias = id
            .and_then(|id| id.as_str().map(str::to_owned))
            .or_else(|| numbered.find(|alias| !aliases.contains(alias)));
        aliases.extend(alias.clone());
        transforms.insert(alias.unwrap_or_default(), item);
    }
    (tree["transforms"], tree["state"]) = (transforms.into(), Value::Null);
    each_text(&mut tree, &mut Vec::new(), &mut |path, text| {
        config.insert(path.join("."), text.clone());
    });
    let tasks = config.remove("tasks").unwrap_or("1".into());
    config.insert("tasks.max".into(), tasks);
    config.extend((!aliases.is_empty()).then(|| ("transforms".into(), aliases.join(","))));
    let (side, role) =
        if kind(&tree) == "source" { ("source", Role::Source) } else { ("sink", Role::Sink) };
    let class = tree[side]["type"].as_str().and_then(|name| plugins::find(name, &[role], registry));
    config.extend(class.map(|(role, name)| ("connector.class".into(), plugins::class(role, name))));
    config
}

/// The connector type in Kafka Connect's terms: a pipeline that writes to Kafka is a source.
pub(crate) fn kind(tree: &Value) -> &'static str {
    if is_kafka(&tree["sink"]) || tree["sink"].get("type").is_none() { "source" } else { "sink" }
}
