//! `shardgate offsets export`: prints a pipeline's offsets as a KCL lease table or as JSON.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::{Error, ExportedSplit, Registry, Result};
use shardgate_runtime::{Activity, Offset, Place};

use super::{Format, is_of_stream, split_statuses};
use crate::cli::commands::selection::{PipelineArgs, SelectedPipeline};
use crate::cluster::ReadOnlyClient;
use crate::offsets::to_json;
use crate::terminal::{print, print_stderr};

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    pipeline_args: PipelineArgs,
    /// The output format [default: kcl for a Kinesis source, else json].
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Exports only this stream.
    #[arg(long, value_name = "NAME")]
    stream: Option<String>,
    /// Writes a multi-stream table, with this `creationEpoch` [default for several streams: each
    /// stream's creation time].
    #[arg(long, value_name = "NUMBER")]
    epoch: Option<u64>,
}

pub(super) async fn run(options: &Options, registry: &Registry) -> Result<()> {
    let selected = SelectedPipeline::find(&options.pipeline_args, registry).await?;
    let pipeline = selected.observer()?;
    let source_format = match options.format {
        Some(format) => format.of_source(&pipeline)?,
        None => pipeline.source.offset_format(),
    };
    if let Some(client) = ReadOnlyClient::connect(&selected.worker).await?
        && client.is_running(&pipeline.name).await
    {
        print_stderr(
            "warning",
            format_args!(
                "a worker is running the pipeline, so these offsets will soon be out of date. For a cutover, first run: shardgate stop {}",
                pipeline.name
            ),
        );
    }
    let mut all = split_statuses(&pipeline).await?;
    all.retain(|status| {
        status.activity != Activity::New
            && options
                .stream
                .as_ref()
                .is_none_or(|name| is_of_stream(&pipeline, &status.split, name))
    });
    if all.is_empty() {
        return Err(Error::fail(format!(
            "{} has no offsets{}",
            pipeline.name,
            options.stream.as_ref().map_or("", |_| " for that stream")
        )));
    }
    if all.iter().any(|status| status.has_state && status.activity != Activity::Ended) {
        print_stderr(
            "warning",
            "the transforms' state is not exported, nor any records that they hold back",
        );
    }
    // Leave out expired splits. They cannot be imported, and a KCL application needs no lease for
    // them.
    let streams: BTreeSet<_> = all
        .iter()
        .filter(|status| status.is_listed)
        .map(|status| status.split.stream.clone())
        .collect();
    all.retain(|status| {
        streams.contains(&status.split.stream)
            && (status.is_listed || status.activity != Activity::Ended)
    });
    let starts: BTreeMap<_, _> = all
        .iter()
        .filter_map(|status| Some((&*status.split.stream, status.start.as_ref()?)))
        .collect();
    let Some(source_format) = source_format else {
        let offsets = all.iter().map(|status| {
            let place = match (status.activity, &status.position) {
                (Activity::Ended, _) => Place::End,
                (_, position) => position.clone().map_or(Place::Start, Place::At),
            };
            to_json(&pipeline, Offset { split: status.split.clone(), place })
        });
        print(format_args!(
            "{:#}",
            json!({ "offsets": Value::from_iter(offsets), "starts": starts })
        ));
        return Ok(());
    };
    let exported = all.iter().map(|status| ExportedSplit {
        split: status.split.clone(),
        parents: status.parents.clone(),
        range: status.range.clone(),
        place: match status.activity {
            Activity::Ended => Place::End,
            _ => status.resumes_at().cloned().map_or(Place::Start, Place::At),
        },
    });
    let (table, warnings) = source_format.export(&Vec::from_iter(exported), options.epoch);
    warnings.iter().for_each(|warning| print_stderr("warning", warning));
    print(format_args!("{table:#}"));
    Ok(())
}
