//! `shardgate offsets`: shows, edits, exports and imports a pipeline's offsets.

mod edit;
mod export;
mod import;
mod show;

use std::time::Duration;

use clap::{Subcommand, ValueEnum};
use shardgate_api::{Budget, Error, OffsetFormat, Record, Registry, Result, SplitId};
use shardgate_runtime::{Pipeline, SplitStatus};
use tokio::time::timeout;

use super::selection::PipelineArgs;
use crate::offsets::with_retries;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Shows the tree of shards, with each shard's position and lag.
    Show(PipelineArgs),
    /// Deletes all offsets and the transforms' state, so that the pipeline starts over.
    Reset(edit::Reset),
    /// Lets a pipeline continue from offsets that have gone back in time, as after a restore, or with
    /// an Iceberg table that has lost rows.
    Accept(edit::Change),
    /// Drops the next record of one shard, after printing it.
    Skip(edit::Skip),
    /// Prints the offsets, for a KCL application or for `import`.
    Export(export::Options),
    /// Imports the offsets of a KCL application or of an export into a pipeline that has no
    /// offsets.
    Import(import::Options),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A KCL lease table, as `aws dynamodb scan` prints it.
    Kcl,
    /// The JSON format of the REST API.
    Json,
}

impl Format {
    /// The source's implementation of this format. `None` for JSON, which the worker handles itself.
    fn of_source(self, pipeline: &Pipeline) -> Result<Option<&dyn OffsetFormat>> {
        match (self, pipeline.source.offset_format()) {
            (Self::Json, _) => Ok(None),
            (Self::Kcl, Some(format)) if format.name() == "kcl" => Ok(Some(format)),
            (Self::Kcl, _) => Err(Error::reject(
                "a KCL lease table is only for a Kinesis source. Other offsets are a JSON object with a list of `offsets`",
            )),
        }
    }
}

pub(crate) async fn run(command: Command, registry: &Registry) -> Result<()> {
    match command {
        Command::Show(pipeline_args) => show::run(&pipeline_args, registry).await,
        Command::Reset(options) => edit::reset(&options, registry).await,
        Command::Accept(change) => edit::accept(&change, registry).await,
        Command::Skip(options) => edit::skip(&options, registry).await,
        Command::Export(options) => export::run(&options, registry).await,
        Command::Import(options) => import::run(&options, registry).await,
    }
}

const PEEK_TIME: Duration = Duration::from_secs(30);
const PEEK_BYTES: usize = 128 << 20;

async fn split_statuses(pipeline: &Pipeline) -> Result<Vec<SplitStatus>> {
    let listing = with_retries(|| pipeline.source.splits()).await?;
    with_retries(|| pipeline.standings(&listing)).await
}

async fn peek(
    pipeline: &Pipeline,
    status: &SplitStatus,
    budget: &Budget,
) -> Result<Option<Record>> {
    let found = timeout(PEEK_TIME, with_retries(|| pipeline.peek(status, budget.clone()))).await;
    found.unwrap_or(Err(Error::retry("the source returned no record within 30s")))
}

/// Whether `name` identifies the stream of `split`: by its full identity, its ARN or its first
/// label.
fn is_of_stream(pipeline: &Pipeline, split: &SplitId, name: &str) -> bool {
    *split.stream == *name
        || split.stream.rsplit_once('@').is_some_and(|(arn, _)| arn == name)
        || pipeline.source.label_values(split).first().is_some_and(|label| label == name)
}
