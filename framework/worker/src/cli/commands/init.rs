//! `shardgate init`: writes a commented pipeline file from the schemas.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Registry, Result, Role};

use super::list::{default, description, keys, meaning};
use crate::config::document::Document;
use crate::config::{PipelineFile, WorkerFile, schema};
use crate::terminal::{print, shell_word};

const WIDTH: usize = 110;

#[derive(Args)]
pub(crate) struct Options {
    /// The file to create [default: stdout].
    file: Option<PathBuf>,
    /// The source's type.
    #[arg(long, value_name = "TYPE", default_value = "kinesis")]
    source: String,
    /// The sink's type.
    #[arg(long, value_name = "TYPE", default_value = "kafka")]
    sink: String,
}

pub(crate) fn run(options: &Options, registry: &Registry) -> Result<()> {
    let mut pipeline = schema::of_pipeline();
    for (key, role, name) in
        [("source", Role::Source, &options.source), ("sink", Role::Sink, &options.sink)]
    {
        let names: Vec<_> =
            registry.types().filter(|(each, _)| *each == role).map(|(_, name)| name).collect();
        let unknown = || Error::reject(ConfigError::unknown(key, name, &names));
        let mut section = registry.schema(role, name).ok_or_else(unknown)?;
        let kind = (
            "type".to_owned(),
            json!({ "description": description(&section), "examples": [name] }),
        );
        let own = section["properties"].as_object().cloned().unwrap_or_default();
        section["properties"] = [kind].into_iter().chain(own).collect();
        section["description"] = Value::Null;
        pipeline["properties"][key] = section;
    }
    let mut text = write(&pipeline);
    let lacks_store =
        Document::parse_all(Path::new("new.yaml"), &text).into_iter().flatten().any(|document| {
            let built = PipelineFile::build(&document, &WorkerFile::default(), registry);
            built.is_err_and(|diagnostics| {
                diagnostics.iter().any(|diagnostic| diagnostic.keys == ["checkpoints"])
            })
        });
    if lacks_store {
        pipeline["properties"]["checkpoints"]["properties"]["path"]["examples"] =
            json!(["checkpoints"]);
        text = write(&pipeline);
    }
    let Some(path) = &options.file else {
        print(text.trim_end());
        return Ok(());
    };
    if path.ends_with("worker.yaml") {
        return Err(Error::reject(
            "`init` writes a pipeline file, but worker.yaml is the worker file. `shardgate list worker` shows its keys",
        ));
    }
    let written = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.map_err(|error| Error::reject(format!("cannot create {}: {error}", path.display())))?;
    print(format_args!(
        "wrote {0}. Edit it, and then run: shardgate check {0}",
        shell_word(path.display())
    ));
    Ok(())
}

fn write(pipeline: &Value) -> String {
    let mut text =
        "## A Shardgate pipeline. Lines with one `#` are optional keys that you can uncomment.\n"
            .to_owned();
    write_keys(pipeline, 0, &mut text);
    text
}

/// Writes each key with its description. A key is commented out unless it is required, has an
/// example, or has a nested key with an example.
fn write_keys(schema: &Value, depth: usize, text: &mut String) {
    let indent = "  ".repeat(depth);
    for (key, schema, is_required) in keys(schema) {
        let (mut line, example) = (String::new(), schema["examples"].get(0));
        text.extend((depth == 0).then_some('\n'));
        for word in meaning(schema).split_whitespace() {
            if line.len() + word.len() > WIDTH {
                *text += &format!("{indent}##{}\n", std::mem::take(&mut line));
            }
            line += &format!(" {word}");
        }
        text.extend((!line.is_empty()).then(|| format!("{indent}##{line}\n")));
        let has_one_below =
            keys(schema).iter().any(|(_, below, _)| below.get("examples").is_some());
        let mark = if is_required || example.is_some() || has_one_below { "" } else { "# " };
        let value = match example {
            Some(Value::String(plain)) => Some(plain.clone()),
            Some(other) => Some(other.to_string()),
            // Skip a default that only describes the value, such as `CLUSTER.PIPELINE`.
            None => default(schema)
                .map(|stated| stated.replace('`', ""))
                .filter(|stated| !stated.contains([' ', '{', '.', '\''])),
        };
        let value = value.map(|value| format!(" {value}")).unwrap_or_default();
        *text += &format!("{indent}{mark}{key}:{value}\n");
        if depth == 0 {
            write_keys(schema, 1, text);
        }
    }
}
