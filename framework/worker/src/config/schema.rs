//! Generates the JSON Schemas of the config files from the structs that parse them.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};
use shardgate_api::{Registry, Role};

use super::WorkerFile;
use super::checkpoint_store::FolderKeys;
use super::kafka::KafkaKeys;
use super::pipeline_keys::Keys;

const DRAFT: &str = "http://json-schema.org/draft-07/schema#";

fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

fn text_key(description: &str) -> Value {
    json!({ "type": "string", "description": description })
}

fn connection() -> Value {
    text_key("One of the worker file's `connections`, whose keys are merged in.")
}

/// Turns the schema `key` into a map of Kafka connection keys, all of them optional.
fn name_a_kafka(key: &mut Value) {
    key["type"] = "object".into();
    key["additionalProperties"] = false.into();
    key["properties"] = of::<KafkaKeys>()["properties"].take();
    key["properties"]["connection"] = connection();
}

/// The schema of a pipeline file, without the keys of specific sources, sinks and transforms.
pub(crate) fn of_pipeline() -> Value {
    let mut schema = of::<Keys>();
    let checkpoints = &mut schema["properties"]["checkpoints"];
    name_a_kafka(checkpoints);
    checkpoints["properties"]["path"] = of::<FolderKeys>()["properties"]["path"].take();
    schema
}

pub(crate) fn of_worker() -> Value {
    let mut schema = of::<WorkerFile>();
    name_a_kafka(&mut schema["properties"]["kafka"]);
    schema
}

pub(crate) fn for_editors(registry: &Registry, is_worker: bool) -> Value {
    let mut schema = if is_worker { of_worker() } else { of_pipeline() };
    loosen(&mut schema);
    schema["$schema"] = DRAFT.into();
    schema["title"] = if is_worker { "Shardgate worker file" } else { "Shardgate pipeline" }.into();
    if !is_worker {
        let negate = json!({ "negate": { "description": "Whether a record must fail the test." } });
        let when = json!({
            "description": "Records that fail this jq expression, or this predicate, pass the transform by.",
            "anyOf": [{ "type": "string" }, section(registry, Role::Predicate, &negate)],
        });
        let redacts = json!({ "description": "Whether dead letters hold a record as it left this transform, and not as it was read." });
        let step = json!({ "id": text_key("Its name, under which its state is stored. Default: its type."), "when": when, "redacts": redacts });
        let keys = &mut schema["properties"];
        keys["transforms"]["items"] = section(registry, Role::Transform, &step);
        for (key, role) in [("source", Role::Source), ("sink", Role::Sink)] {
            keys[key]["allOf"] =
                json!([section(registry, role, &json!({ "connection": connection() }))]);
        }
    }
    schema
}

/// The schema of a map that has a `type` of `role`, that type's keys, and the keys in `more`.
fn section(registry: &Registry, role: Role, more: &Value) -> Value {
    let names: Vec<_> =
        registry.types().filter(|(each, _)| *each == role).map(|(_, name)| name).collect();
    // Kafka Connect spells type names in CamelCase.
    let camel = |name: &str| {
        name.split('_')
            .filter_map(|word| Some(word.get(..1)?.to_uppercase() + &word[1..]))
            .collect::<String>()
    };
    let case = |name: &&str| {
        let mut keys = registry.schema(role, name).unwrap_or_default();
        loosen(&mut keys);
        keys["properties"]["type"] =
            json!({ "description": keys["description"].as_str().unwrap_or_default() });
        for (key, schema) in more.as_object().into_iter().flatten() {
            keys["properties"][key] = schema.clone();
        }
        if let Some(Value::Array(mut required)) =
            keys.as_object_mut().and_then(|keys| keys.remove("required"))
        {
            // The brokers may come from the worker file.
            required.retain(|key| key != "brokers");
            keys["anyOf"] = json!([{ "required": required }, { "required": ["connection"] }]);
        }
        json!({ "if": { "properties": { "type": { "enum": [name, camel(name)] } }, "required": ["type"] }, "then": keys })
    };
    let spellings = names.iter().flat_map(|name| [name.to_string(), camel(name)]);
    let kind = json!({ "anyOf": [{ "enum": names }, { "pattern": format!(r"^({})$|\$\{{", Vec::from_iter(spellings).join("|")) }] });
    let cases = names.iter().map(case).chain([json!(true)]);
    json!({ "type": "object", "required": ["type"], "properties": { "type": kind }, "allOf": cases.collect::<Value>() })
}

/// Widens a schema to what the parser accepts: `${...}` for any scalar, a number for a string, a
/// string for a list, and an empty section.
fn loosen(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|keyword, _| !["$schema", "title", "format"].contains(&keyword.as_str()));
    if let Some(choices) = keywords.remove("oneOf") {
        keywords.insert("anyOf".into(), choices);
    }
    for (keyword, value) in keywords.iter_mut() {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(keys)) => keys.values_mut().for_each(loosen),
            ("anyOf", Value::Array(choices)) => choices.iter_mut().for_each(loosen),
            ("items" | "additionalProperties", inner) => loosen(inner),
            _ => {}
        }
    }
    let fixed = ["const", "enum"]
        .into_iter()
        .find_map(|keyword| Some(json!({ keyword: keywords.remove(keyword)? })));
    if let Some(fixed) = fixed {
        keywords.insert("anyOf".into(), json!([fixed, { "type": "string", "pattern": r"\$\{" }]));
    }
    let Some(types) = keywords.get_mut("type") else { return };
    let has = |name: &str| types.to_string().contains(name);
    *types = match () {
        () if has("object") => json!(["object", "null"]),
        () if has("array") => json!(["array", "string", "null"]),
        () if has("string") => json!(["string", "number", "boolean", "null"]),
        () if has("boolean") => json!(["boolean", "string", "null"]),
        () if has("integer") || has("number") => json!(["number", "string", "null"]),
        () => return,
    };
}
