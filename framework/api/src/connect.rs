//! Tables that translate the config of a Kafka Connect connector.
//!
//! A source or sink lists the Java classes that it replaces in `CONNECT_CLASSES`. The REST API and
//! `shardgate convert` then accept their configs. Never ignore a key that changes where or what is
//! written: refuse it, and name the alternative.
//!
//! ```
//! use shardgate_api::connect::{ConnectClass, Rule, Translation};
//!
//! const QUEUE_SINK: ConnectClass = ConnectClass {
//!     name: "com.example.QueueSinkConnector",
//!     marker: "queue.url",
//!     keys: &[
//!         ("queue.url", Rule::To("sink.url")),
//!         ("queue.threads", Rule::Ignored("`tasks.max` sets the concurrency")),
//!     ],
//!     finish: |_| {},
//! };
//! let config = [("queue.url".to_owned(), "q://a".to_owned())].into();
//! let mut translation = Translation::new(&config);
//! translation.apply(&QUEUE_SINK);
//! assert_eq!(translation.settings[0].path, "sink.url");
//! ```

use std::collections::{BTreeMap, BTreeSet};

/// A Kafka Connect connector that a source or a sink replaces.
pub struct ConnectClass {
    /// The class's full name.
    pub name: &'static str,
    /// A key that every config of this class has, such as `queue.url`. A config in which no key begins
    /// with its first part, `queue.`, uses Shardgate's keys and gets none of the class's defaults.
    pub marker: &'static str,
    /// The rule for each key. A key that ends in `*` stands for every key with that prefix. The
    /// first match counts.
    pub keys: &'static [(&'static str, Rule)],
    /// Translates the [`Rule::Combined`] keys, and sets the class's defaults.
    pub finish: fn(&mut Translation<'_>),
}

/// What becomes of one key. A path names a key of the pipeline file, such as `sink.table`. Values
/// are compared without regard to letter case.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Rule {
    /// The value goes to this path. In place of a `*`, the path gets the rest of the key.
    To(&'static str),
    /// The function converts the value for this path, or gives the reason to refuse it.
    Converted(&'static str, fn(&str) -> Result<String, &'static str>),
    /// Each listed value has a counterpart at this path. Any other value is refused for this reason.
    Choice(&'static str, &'static [(&'static str, &'static str)], &'static str),
    /// The key cannot affect the result, for this reason.
    Ignored(&'static str),
    /// These values ask for what Shardgate does anyway. Any other value is refused for this reason.
    Only(&'static [&'static str], &'static str),
    /// The key is refused for this reason, unless its value is empty.
    Refused(&'static str),
    /// [`ConnectClass::finish`] reads the key.
    Combined,
}

/// For [`Rule::Converted`]: turns a number of milliseconds into an interval.
pub fn millis(text: &str) -> Result<String, &'static str> {
    text.parse::<u32>()
        .map(|millis| format!("{millis}ms"))
        .map_err(|_| "expected a number of milliseconds")
}

/// One value of the pipeline.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Setting {
    /// The config's key that it comes from. Errors in the value are reported under this key.
    pub key: String,
    /// The key of the pipeline file, with dots.
    pub path: String,
    /// The value.
    pub value: String,
}

impl Setting {
    /// A setting from its parts.
    pub fn new(key: &str, path: impl Into<String>, value: impl Into<String>) -> Self {
        Self { key: key.into(), path: path.into(), value: value.into() }
    }
}

/// A config, and what it has been translated to so far.
#[non_exhaustive]
pub struct Translation<'a> {
    config: &'a BTreeMap<String, String>,
    /// The keys that a rule has matched.
    pub handled: BTreeSet<&'a str>,
    /// The values of the pipeline.
    pub settings: Vec<Setting>,
    /// Transforms that run after the config's own. Their paths are relative to the transform.
    pub transforms: Vec<Vec<Setting>>,
    /// Each refused key, with the reason.
    pub errors: Vec<(String, String)>,
    /// Each ignored key, and each difference that the user should know of, with an explanation.
    pub notes: Vec<(String, String)>,
}

impl<'a> Translation<'a> {
    /// Begins to translate `config`.
    pub fn new(config: &'a BTreeMap<String, String>) -> Self {
        Self {
            config,
            handled: BTreeSet::new(),
            settings: Vec::new(),
            transforms: Vec::new(),
            errors: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// The value of `key`, unless it is missing or empty.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.config.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// Whether the config has `key`, even with an empty value.
    pub fn has(&self, key: &str) -> bool {
        self.config.contains_key(key)
    }

    /// Each key that begins with `prefix`, with the rest of the key and its value.
    pub fn with_prefix(&self, prefix: &str) -> Vec<(&'a str, &'a str, &'a str)> {
        let all = self.config.iter();
        all.filter_map(|(key, value)| Some((&**key, key.strip_prefix(prefix)?, &**value))).collect()
    }

    /// Whether `key` has this value, in any letter case.
    pub fn is(&self, key: &str, value: &str) -> bool {
        self.get(key).is_some_and(|given| given.eq_ignore_ascii_case(value))
    }

    /// Sets `path` because of `key`.
    pub fn set(&mut self, key: &str, path: &str, value: impl Into<String>) {
        self.settings.push(Setting::new(key, path, value));
    }

    /// Adds a transform because of `key`.
    pub fn add_transform(&mut self, key: &str, settings: &[(&str, &str)]) {
        let settings = settings.iter().map(|(path, value)| Setting::new(key, *path, *value));
        self.transforms.push(settings.collect());
    }

    /// Adds a transform that drops tombstones, because of `key`.
    pub fn drop_tombstones(&mut self, key: &str) {
        self.add_transform(key, &[("type", "filter"), ("when.type", "record_is_tombstone")]);
    }

    /// Refuses `key`. The reason should name the alternative.
    pub fn refuse(&mut self, key: &str, reason: impl Into<String>) {
        self.errors.push((key.into(), reason.into()));
    }

    /// Tells the user about `key`.
    pub fn note(&mut self, key: &str, note: impl Into<String>) {
        self.notes.push((key.into(), note.into()));
    }

    /// Translates the keys of `class`, if the config has any that only this class knows.
    pub fn apply(&mut self, class: &ConnectClass) {
        let prefix = class.marker.split_inclusive('.').next().unwrap_or_default();
        if self.config.keys().any(|key| key.starts_with(prefix)) {
            if self.get(class.marker).is_none() {
                self.refuse(class.marker, "is required; add it");
            }
            self.apply_rules(class.keys);
            (class.finish)(self);
        }
    }

    /// Translates each key that matches one of `rules`, unless an earlier rule has handled it.
    pub fn apply_rules(&mut self, rules: &[(&str, Rule)]) {
        for (key, value) in self.config {
            let found = rules.iter().find_map(|(pattern, rule)| match pattern.strip_suffix('*') {
                Some(prefix) => Some((key.strip_prefix(prefix)?, rule)),
                None => (pattern == key).then_some(("", rule)),
            });
            if let Some((rest, rule)) = found
                && self.handled.insert(key)
                && !value.trim().is_empty()
            {
                self.apply_rule(key, rest, value, *rule);
            }
        }
    }

    fn apply_rule(&mut self, key: &str, rest: &str, value: &str, rule: Rule) {
        let is = |known: &str| known.eq_ignore_ascii_case(value.trim());
        match rule {
            Rule::To(path) => self.set(key, &path.replace('*', rest), value),
            Rule::Converted(path, convert) => match convert(value.trim()) {
                Ok(converted) => self.set(key, path, converted),
                Err(reason) => self.refuse(key, reason),
            },
            Rule::Choice(path, choices, reason) => {
                match choices.iter().find(|(known, _)| is(known)) {
                    Some((_, counterpart)) => self.set(key, path, *counterpart),
                    None => self.refuse(key, reason),
                }
            }
            Rule::Ignored(reason) => self.note(key, format!("ignored: {reason}")),
            Rule::Only(values, _) if values.iter().any(|known| is(known)) => {
                self.note(key, "needs no setting, because Shardgate has only this behaviour");
            }
            Rule::Only(_, reason) | Rule::Refused(reason) => self.refuse(key, reason),
            Rule::Combined => {}
        }
    }
}
