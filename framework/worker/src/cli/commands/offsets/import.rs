//! `shardgate offsets import`: sets a pipeline's offsets from a KCL lease table or from JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::config::Moment;
use shardgate_api::{
    Budget, Error, ImportOptions, ImportedOffsets, Registry, Result, Resume, Split, Timestamp,
};
use shardgate_runtime::{Edit, Offset, Pipeline, Place};

use super::edit::Change;
use super::{Format, PEEK_BYTES, is_of_stream};
use crate::cli::commands::selection::SelectedPipeline;
use crate::config::text::read_up_to;
use crate::offsets::{describe_position, from_json, to_json, with_retries};
use crate::terminal::{print_stderr, table};

const MAX_MEBIBYTES: u64 = 64;

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    change: Change,
    /// The file of offsets.
    #[arg(long, value_name = "FILE")]
    from: PathBuf,
    /// The file's format [default: detected from its content].
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// For a KCL table: the table's stream if the pipeline has several, or the stream to take from
    /// a multi-stream table.
    #[arg(long, value_name = "NAME")]
    stream: Option<String>,
    /// For KCL leases that are still at AT_TIMESTAMP or LATEST: the time from which the application reads them.
    #[arg(long, value_name = "TIME", value_parser = time)]
    start_time: Option<Timestamp>,
}

fn time(text: &str) -> Result<Timestamp, String> {
    Moment::or_named(text, &[], |moment| moment.resolve(Timestamp::now()))
        .map_err(|error| error.to_string())
}

pub(super) async fn run(options: &Options, registry: &Registry) -> Result<()> {
    let selected = SelectedPipeline::find(&options.change.pipeline_args, registry).await?;
    let pipeline = selected.observer()?;
    let refused =
        |why: &dyn std::fmt::Display| Error::reject(format!("{}: {why}", options.from.display()));
    let text = read_up_to(&options.from, MAX_MEBIBYTES)
        .map_err(|why| refused(&format_args!("the file {why}")))?;
    let file: Value = serde_json::from_str(&text).map_err(|error| {
        refused(&format_args!(
            "the file is not one JSON value: {error}. Scan a table with `--output json`"
        ))
    })?;
    let source_format = match options.format {
        Some(format) => format.of_source(&pipeline),
        None if file.get("offsets").is_some() => Ok(None),
        None => pipeline
            .source
            .offset_format()
            .map_or(Format::Kcl.of_source(&pipeline), |own| Ok(Some(own))),
    };
    let source_format = source_format.map_err(|error| refused(&error))?;
    let mut listing = with_retries(|| pipeline.source.splits()).await?;
    if let Some(name) = &options.stream {
        listing.retain(|split| is_of_stream(&pipeline, &split.id, name));
        if listing.is_empty() || source_format.is_none() {
            return Err(Error::reject(
                "--stream must name one of the pipeline's streams, and is only for KCL tables",
            ));
        }
    }
    let mut flags = ImportOptions::default();
    flags.is_narrowed = options.stream.is_some();
    flags.start_time = options.start_time;
    let read = match source_format {
        Some(format) => format.import(&file, &listing, &flags),
        None => read_json(&pipeline, &file, &listing),
    };
    let ImportedOffsets { offsets, starts, warnings, .. } = read.map_err(|why| refused(&why))?;
    for (stream, start) in &starts {
        // The only way to validate a start position is to open a split at it.
        if let Some(split) = listing.iter().find(|split| *split.id.stream == **stream) {
            let opened = pipeline
                .source
                .open(&split.id, Resume::new(Some(start.clone()), Budget::new(PEEK_BYTES)))
                .await;
            opened.map_err(|error| refused(&format_args!("the start of {stream}: {error}")))?;
        }
    }
    warnings.iter().for_each(|warning| print_stderr("warning", warning));
    let row = |Offset { split, place }: &Offset| {
        let place = match place {
            Place::End => "has ended".into(),
            Place::At(position) => format!("from {}", describe_position(position)),
            Place::Start => "from its start".into(),
        };
        vec![
            String::new(),
            pipeline.source.label_values(split).into_iter().next().unwrap_or_default(),
            split.name.to_string(),
            place,
        ]
    };
    let summary = format!("these offsets:\n{}", table(&Vec::from_iter(offsets.iter().map(row))));
    let result = json!({ "offsets": Value::from_iter(offsets.iter().map(|offset| to_json(&pipeline, offset.clone()))), "starts": starts });
    let edit = Edit::Import { offsets, starts };
    options.change.apply(&selected, &edit, result, ["imported", "would import"], &summary).await
}

fn read_json(
    pipeline: &Pipeline,
    file: &Value,
    listing: &[Split],
) -> Result<ImportedOffsets, String> {
    let items = file["offsets"]
        .as_array()
        .filter(|items| !items.is_empty())
        .ok_or("expected a list of `offsets` that is not empty")?;
    let offsets = items
        .iter()
        .map(|item| from_json(pipeline, item).map_err(|error| error.to_string()))
        .collect::<Result<_, _>>()?;
    let starts: BTreeMap<_, _> =
        file["starts"].as_object().cloned().into_iter().flatten().collect();
    let mut import = ImportedOffsets::default();
    import.offsets = offsets;
    import.starts = starts;
    let mut unused: BTreeSet<_> = import.starts.keys().map(String::as_str).collect();
    let mut streams = BTreeMap::<&str, Vec<&Split>>::new();
    listing.iter().for_each(|split| streams.entry(&split.id.stream).or_default().push(split));
    for (stream, splits) in streams {
        let named = import
            .offsets
            .iter()
            .map(|offset| &offset.split)
            .filter(|named| is_of_stream(pipeline, &splits[0].id, &named.stream));
        let named: BTreeSet<_> = named.map(|named| &named.name).collect();
        let listed: BTreeSet<_> = splits.iter().map(|split| &split.id.name).collect();
        // A child of a listed parent may be left out, because it is read after its parents anyway.
        let is_left_out = |split: &&&Split| {
            !named.contains(&split.id.name)
                && !split.parents.iter().any(|parent| listed.contains(parent))
        };
        match splits.iter().find(is_left_out) {
            _ if !unused.remove(stream) && named.is_empty() => import.warnings.push(format!(
                "the file has no offset of {stream}. Unless it has some already, it begins at `start`, or under a pattern at its beginning"
            )),
            Some(split) => return Err(format!("it leaves out {}. Add that split, with a null offset to read all of it", split.id)),
            None => {}
        }
    }
    match unused.first() {
        Some(stream) => Err(format!("the pipeline does not read {stream:?}")),
        None => Ok(import),
    }
}
