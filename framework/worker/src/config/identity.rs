//! Digests of what a pipeline reads and writes. They are stored, so their input must not change.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};
use shardgate_api::{Location, Registry, Role};

/// The keys of transforms that choose a record's topic.
const ROUTING_KEYS: [&str; 4] = ["topic", "topic_format", "regex", "replacement"];

#[derive(Clone)]
pub(crate) struct Identity {
    /// One digest for each stream, topic or path that the source names.
    pub sources: BTreeSet<String>,
    pub sink: String,
    /// A digest of all expanded names on which the workers of a cluster must agree.
    pub expansion: String,
}

/// The type and the location of a source or a sink.
struct Endpoint {
    kind: &'static str,
    names: Vec<String>,
    is_shared: bool,
}

impl Identity {
    /// `tree` is the unexpanded pipeline. `source` and `sink` are its sections with variables
    /// expanded and connections merged in.
    pub(super) fn new(
        tree: &Value,
        expanded: &Value,
        source: &Value,
        sink: &Value,
        folder: &Path,
        registry: &Registry,
    ) -> Self {
        let mut source = Endpoint::new(Role::Source, source, &tree["source"], registry);
        // A local path is recorded twice: as written, and with its links and `..` resolved.
        if !source.is_shared {
            let resolved = source.names.iter().flat_map(|name| folder.join(name).canonicalize());
            let resolved: Vec<_> = resolved.map(|path| path.to_string_lossy().into()).collect();
            source.names.extend(resolved);
        }
        let sink = Endpoint::new(Role::Sink, sink, &tree["sink"], registry);
        let steps = expanded["transforms"].as_array().into_iter().flatten();
        let routes: Vec<_> = steps
            .filter(|step| super::may_route(step))
            .map(|step| ROUTING_KEYS.map(|key| &step[key]))
            .collect();
        let errors = &expanded["errors"];
        let mut expansion = vec![
            json!(source.is_shared.then_some(&source.names)),
            json!(sink.is_shared.then_some(&sink.names)),
            json!(routes),
            errors["dead_letter_topic"].clone(),
            errors["dead_letter_table"].clone(),
        ];
        expansion.extend(expanded["source"].get("end").filter(|end| !end.is_null()).cloned());
        Self {
            sources: source
                .names
                .iter()
                .map(|name| short_digest(&json!([source.kind, name])))
                .collect(),
            sink: short_digest(&json!([sink.kind, sink.names])),
            expansion: short_digest(&expansion.into()),
        }
    }
}

impl Endpoint {
    fn new(role: Role, section: &Value, as_written: &Value, registry: &Registry) -> Self {
        let (kind, location) = registry.location(role, section).unwrap_or(("", Location::Unknown));
        let mut names = Vec::new();
        match location {
            Location::Shared(keys) | Location::Local(keys) => add_names(section, keys, &mut names),
            _ => names.push(super::digest(as_written)),
        }
        names.sort();
        Self { kind, names, is_shared: matches!(location, Location::Shared(_)) }
    }
}

/// Collects the names under `keys`. A list may be a comma-separated string, and its items may be
/// maps with the same keys.
fn add_names(value: &Value, keys: &[&str], names: &mut Vec<String>) {
    match value {
        Value::Object(map) => {
            keys.iter().filter_map(|key| map.get(*key)).for_each(|own| add_names(own, keys, names));
        }
        Value::Array(items) => items.iter().for_each(|item| add_names(item, keys, names)),
        Value::String(text) => names.extend(text.split(',').map(|name| name.trim().to_owned())),
        _ => {}
    }
}

/// The first 64 bits of the SHA-256 of compact JSON, in hex.
pub(crate) fn short_digest(value: &Value) -> String {
    super::pipeline::sha256_hex(value)[..16].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected digests are those of `sha256sum`. A change here stops every stored pipeline.
    #[test]
    fn the_digests_stay_as_they_are_stored() {
        let expanded = json!({
            "transforms": [{ "type": "jq", "topic": ".t" }, { "type": "mask_field", "replacement": "x" }],
            "errors": { "dead_letter_topic": "d" },
        });
        let identity = Identity::new(
            &json!({}),
            &expanded,
            &json!({}),
            &json!({}),
            Path::new(""),
            &Registry::default(),
        );
        assert_eq!(identity.expansion, "9d0c2a5bfdd0aaaa");
    }

    #[test]
    fn a_list_has_the_same_names_however_it_is_written() {
        for section in [
            json!({ "streams": "a, b", "region": "r" }),
            json!({ "streams": ["a", { "stream": "b", "assume_role": { "arn": "x" } }] }),
        ] {
            let mut names = Vec::new();
            add_names(&section, &["stream", "streams"], &mut names);
            assert_eq!(names, ["a", "b"]);
        }
    }
}
