//! Translates the transforms, predicates and converters of a flat config to the `transforms` list.

use shardgate_api::connect::{Setting, Translation};
use shardgate_api::{Registry, Role};

use super::converters;
use super::{Config, Unflattened, split};
use crate::config::MAX_STEPS;
use crate::rest::plugins;

impl Unflattened {
    /// As in Kafka Connect, a source's converters run after its transforms, and a sink's run before
    /// them.
    pub(super) fn set_steps(
        &mut self,
        config: &Config,
        translation: &Translation<'_>,
        is_source: bool,
        registry: &Registry,
    ) {
        let listed = config.get("transforms").map_or("", String::as_str).split(',');
        let aliases: Vec<_> = listed.map(str::trim).filter(|alias| !alias.is_empty()).collect();
        if aliases.len() > MAX_STEPS {
            return self.refuse("transforms", &format!("may have up to {MAX_STEPS} items"));
        }
        let converters =
            ["key", "value"].map(|part| converters::transform(config, part, is_source, self));
        let converters: Vec<_> = converters.into_iter().flatten().collect();
        let (before, after) =
            if is_source { (&[][..], &converters[..]) } else { (&converters[..], &[][..]) };
        self.set_transforms(config, before.len(), &aliases, registry);
        let later =
            (before.len() + aliases.len()..).zip(translation.transforms.iter().chain(after));
        for (index, settings) in before.iter().enumerate().chain(later) {
            self.set_step(index, settings);
        }
    }

    fn set_step(&mut self, index: usize, settings: &[Setting]) {
        for Setting { key, path, value, .. } in settings {
            let place = split(&format!("transforms.{index}.{path}"));
            // An error can refer to the whole transform or its whole registry, so map those paths
            // too.
            self.keys.extend((2..place.len()).map(|depth| (place[..depth].to_vec(), key.clone())));
            self.set(key, place, value);
        }
    }

    fn set_transforms(
        &mut self,
        config: &Config,
        first: usize,
        aliases: &[&str],
        registry: &Registry,
    ) {
        for (index, alias) in (first..).zip(aliases) {
            let (prefix, item) =
                (format!("transforms.{alias}"), vec!["transforms".to_owned(), index.to_string()]);
            let below = |key: &str| [&item[..], &split(key)].concat();
            self.keys.insert(item.clone(), format!("{prefix}.type"));
            self.set("transforms", below("id"), alias);
            self.set_plugin(config, &prefix, &item, Role::Transform, registry);
            let (predicate, negate) = (format!("{prefix}.predicate"), format!("{prefix}.negate"));
            if let Some(name) = config.get(&predicate).filter(|name| !name.is_empty()) {
                self.keys.insert(below("when"), predicate);
                self.set_plugin(
                    config,
                    &format!("predicates.{name}"),
                    &below("when"),
                    Role::Predicate,
                    registry,
                );
                config.get(&negate).inspect(|value| self.set(&negate, below("when.negate"), value));
            } else if config.contains_key(&negate) {
                self.refuse(&negate, "needs a `predicate`");
            }
        }
    }

    /// Copies the flat keys below `prefix` to the transform or predicate at `place`.
    fn set_plugin(
        &mut self,
        config: &Config,
        prefix: &str,
        place: &[String],
        role: Role,
        registry: &Registry,
    ) {
        let type_key = format!("{prefix}.type");
        let Some(class) = config.get(&type_key) else {
            return self.refuse(&type_key, "is missing");
        };
        let (class, part) = class.split_once('$').unwrap_or((class, "Value"));
        let name = plugins::find(class, &[role], registry).map_or(class, |(_, name)| name);
        let (schema, below) = (registry.schema(role, name).unwrap_or_default(), |key: &str| {
            [place, &split(key)].concat()
        });
        self.set(&type_key, below("type"), name);
        if part != "Value" {
            self.set(&type_key, below("apply_to"), part);
        }
        let options = config.iter().filter_map(|(key, value)| {
            Some((key, key.strip_prefix(prefix)?.strip_prefix('.')?, value))
        });
        for (key, option, value) in options.filter(|(_, option, _)| {
            !["type", "predicate", "negate", "plugin.version"].contains(option)
        }) {
            let joined = option.replace('.', "_");
            let is_nested = option.split_once('.').is_some_and(|(first, _)| {
                first == "when" || schema["properties"].get(first).is_some()
            });
            let option = if is_nested && schema["properties"].get(&joined).is_none() {
                option
            } else {
                &joined
            };
            // Kafka Connect has its own `${...}` placeholders in these two keys, so escape them.
            let is_verbatim =
                ["topic_format", "replacement"].contains(&option) && !value.contains("$${");
            self.set(
                key,
                below(option),
                &if is_verbatim { value.replace("${", "$${") } else { value.clone() },
            );
        }
    }
}
