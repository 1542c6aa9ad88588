//! `shardgate convert`: prints the pipeline file for a Kafka Connect config.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use serde_json::{Map, Value, json};
use shardgate_api::Registry;

use crate::config::expand::each_text;
use crate::config::{self, Diagnostic, PipelineFile, WorkerFile, is_kafka, secrets, text};
use crate::rest::flat::{Config, Unflattened};
use crate::terminal::{print, print_stderr, usage_error};

const BROKERS: &str = "${KAFKA_BROKERS:-127.0.0.1:9092}";

/// The order of a pipeline's sections in the output.
const ORDER: [&str; 5] = ["name", "tasks", "source", "transforms", "sink"];

#[derive(Args)]
pub(crate) struct Options {
    /// A JSON file with the connector's config, or with its `name` and `config`.
    #[arg(value_name = "CONFIG.json")]
    file: PathBuf,
    /// The worker file that the pipeline will run with. If it has a `kafka`, the pipeline names no brokers.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub(crate) fn run(options: &Options, registry: &Registry) -> ExitCode {
    let file = options.file.display();
    let config = match read(&options.file) {
        Ok(config) => config,
        Err(reason) => return usage_error(&[format!("{file}: the file {reason}")]),
    };
    let mut worker = match config::without_secrets(|| {
        options.config.as_deref().map(WorkerFile::read).transpose()
    }) {
        Ok(worker) => worker.unwrap_or_default(),
        Err(diagnostics) => return usage_error(&diagnostics),
    };
    let mut made = Unflattened::new(&config, registry);
    if worker.kafka.is_none() {
        for side in ["source", "sink"] {
            let section = &made.tree[side];
            if is_kafka(section)
                && section.get("brokers").is_none()
                && section.get("connection").is_none()
            {
                made.tree[side]["brokers"] = BROKERS.into();
            }
        }
        worker.kafka = Some(json!({ "brokers": "127.0.0.1:9092" }));
    }
    let errors = made.errors(&validate(&made.tree, &worker, registry));
    if !errors.is_empty() {
        return usage_error(&Vec::from_iter(
            errors.iter().map(|(key, message)| format!("{file}: {key}: {message}")),
        ));
    }

    if is_kafka(&made.tree["source"])
        && made.tree["source"].get("start").is_none_or(|start| start == "earliest")
    {
        let group = format!("connect-{}", config["name"]);
        let note = format!(
            "the pipeline reads its topics from the beginning. To continue where the connector stopped, give the source `start: group_offsets` and `group_id: {group}`"
        );
        made.notes.push(("name".into(), note));
    }
    if !config.contains_key("value.converter") {
        made.notes.push(("value.converter".into(), "is not set, so values keep their bytes. If the Connect worker sets a converter, add it to the config".into()));
    }
    for (key, note) in &made.notes {
        print(format_args!("# {}: {note}", key.escape_debug()));
    }
    for (key, _) in secrets::literals(&made.tree) {
        print_stderr(
            "warning",
            format_args!("{key} holds a secret; replace it with `${{VAR}}` or `${{file:PATH}}`"),
        );
    }
    match serde_yaml::to_string(&tidy(made.tree)) {
        Ok(yaml) => yaml.lines().for_each(print),
        Err(error) => return usage_error(&[error]),
    }
    ExitCode::SUCCESS
}

/// An error completes the phrase "the file ...".
fn read(path: &Path) -> Result<Config, String> {
    let json: Value = serde_json::from_str(&text::read_up_to(path, 1)?)
        .map_err(|error| format!("is not JSON: {error}"))?;
    let keys = json.get("config").unwrap_or(&json).as_object().ok_or("must hold a JSON object")?;
    let mut config = Config::new();
    for (key, value) in keys {
        match value {
            Value::Null => None,
            Value::String(text) => config.insert(key.clone(), text.clone()),
            Value::Bool(_) | Value::Number(_) => config.insert(key.clone(), value.to_string()),
            _ => {
                return Err(format!(
                    "must have a single value for {key:?}: a config is flat, with dots in its keys"
                ));
            }
        };
    }
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    config.entry("name".into()).or_insert(json["name"].as_str().unwrap_or(&stem).into());
    if config.contains_key("connector.class") {
        Ok(config)
    } else {
        Err("has no `connector.class`".into())
    }
}

/// Variables, secrets and files need not exist on this machine, so errors in their keys are left out.
fn validate(tree: &Value, worker: &WorkerFile, registry: &Registry) -> Vec<Diagnostic> {
    let mut unknowable = Vec::new();
    each_text(&mut tree.clone(), &mut Vec::new(), &mut |path, text| {
        if text.replace("$${", "").contains("${")
            || path.last().is_some_and(|key| key.ends_with("_file"))
        {
            unknowable.push(path.to_vec());
        }
    });
    let build = || PipelineFile::from_tree(tree.clone(), Path::new("."), false, worker, registry);
    let mut found = config::without_secrets(build).err().unwrap_or_default();
    found
        .retain(|diagnostic| diagnostic.is_unknown_key() || !unknowable.contains(&diagnostic.keys));
    found
}

/// Puts `type` and the main sections first, and writes numbers and booleans without quotes.
fn tidy(tree: Value) -> Value {
    match tree {
        Value::Object(mut keys) => {
            let first = ["type"]
                .iter()
                .chain(&ORDER)
                .filter_map(|key| keys.shift_remove_entry(*key))
                .collect::<Vec<_>>();
            first
                .into_iter()
                .chain(keys)
                .map(|(key, value)| (key, tidy(value)))
                .collect::<Map<_, _>>()
                .into()
        }
        Value::Array(items) => items.into_iter().map(tidy).collect(),
        Value::String(text) => match (text.parse::<bool>(), text.parse::<u32>()) {
            (Ok(flag), _) => flag.into(),
            (_, Ok(number)) if number.to_string() == text => number.into(),
            _ => text.into(),
        },
        other => other,
    }
}
