//! `shardgate offsets reset`, `accept` and `skip`, and the steps that all edits of offsets share.

use std::sync::Arc;

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::{Budget, DeadLetter, Error, Registry, Result, Timestamp};
use shardgate_runtime::{Activity, Edit, Offset, Place, StillWanted};

use super::{PEEK_BYTES, is_of_stream, peek, split_statuses};
use crate::cli::commands::selection::{PipelineArgs, SelectedPipeline};
use crate::cluster::ReadOnlyClient;
use crate::offsets::{describe_position, record_name, with_retries};
use crate::terminal::{contents, one_line, print, print_stderr};

#[derive(Args)]
pub(crate) struct Change {
    #[command(flatten)]
    pub pipeline_args: PipelineArgs,
    /// Prints what would be done, and changes nothing.
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
pub(crate) struct Reset {
    #[command(flatten)]
    change: Change,
    /// Any value of the source's `start` key, such as `trim_horizon`, `latest`, a time or `2h ago`;
    /// or `start` for the value in the file.
    #[arg(long, value_name = "START")]
    to: String,
}

#[derive(Args)]
pub(crate) struct Skip {
    #[command(flatten)]
    change: Change,
    /// The shard, partition or file. Optional if only one has unread records.
    #[arg(long, value_name = "NAME", visible_alias = "split")]
    shard: Option<String>,
    /// The shard's stream or topic, if the pipeline has several.
    #[arg(long, value_name = "NAME")]
    stream: Option<String>,
    /// Skips only if this is the next record, so that a second run skips nothing. A failed task's
    /// status gives the value.
    #[arg(long, value_name = "RECORD")]
    record: Option<String>,
}

impl Change {
    /// Applies `edit`. Then prints `result` as JSON, or a verb followed by `summary`. `verbs` holds
    /// the verb for a real run and the verb for a dry run.
    pub(super) async fn apply(
        &self,
        selected: &SelectedPipeline<'_>,
        edit: &Edit,
        mut result: Value,
        verbs: [&str; 2],
        summary: &str,
    ) -> Result<()> {
        let client = ReadOnlyClient::connect(&selected.worker).await?.map(Arc::new);
        let pipeline =
            if self.dry_run { selected.observer()? } else { selected.actor(client.clone())? };
        let name = &pipeline.name;
        // Fencing makes an edit safe in any case. But a running worker would undo the halt that the
        // edit relies on.
        let is_running = match client {
            Some(client) => client.is_running(name).await,
            None => false,
        };
        let running = format!("a worker has the pipeline. First run: shardgate stop {name}");
        if is_running && !self.dry_run {
            return Err(Error::fail(running));
        }
        // Validate first, so that a refused edit creates no topic.
        with_retries(|| pipeline.try_out(edit)).await?;
        if !self.dry_run {
            let still_wanted: StillWanted = Box::new(|| Box::pin(async { Ok(()) }));
            with_retries(|| pipeline.halt(edit, &still_wanted)).await?;
        } else if is_running {
            print_stderr("warning", running);
        }
        (result["pipeline"], result["dry_run"]) = (json!(name), json!(self.dry_run));
        if self.pipeline_args.json {
            print(result)
        } else {
            print(format_args!("{} {summary}", verbs[usize::from(self.dry_run)]))
        }
        Ok(())
    }
}

pub(super) async fn reset(options: &Reset, registry: &Registry) -> Result<()> {
    let selected = SelectedPipeline::find(&options.change.pipeline_args, registry).await?;
    let pipeline = selected.starting_at(&options.to, "--to")?;
    let (mut places, mut shown) = (Vec::new(), Vec::new());
    let edit = if options.to == "start" {
        Edit::Reset
    } else {
        let starts = with_retries(|| pipeline.source.starts(&[])).await?;
        if starts.iter().any(|start| start.needs_stored) {
            return Err(Error::reject(
                "--to: `stored` is not a position. To only delete the offsets, use `--to start`",
            ));
        }
        for start in &starts {
            let position =
                start.position.as_ref().map_or("its beginning".into(), describe_position);
            if start.oldest > Some(Timestamp::now()) {
                print_stderr(
                    "warning",
                    "that time is in the future, so records before it are never delivered",
                );
            }
            let stream =
                if start.stream == "*" { "any stream that appears later" } else { &start.stream };
            shown.push(format!("\n  {}", one_line(format_args!("{stream} starts at {position}"))));
            places.push(json!({ "stream": start.stream, "position": start.position }));
        }
        Edit::Restart(starts)
    };
    let stored = with_retries(|| pipeline.standings(&[])).await?;
    if stored.iter().any(|status| status.has_state) {
        print_stderr(
            "warning",
            "the transforms' state goes too, with any records that they hold back",
        );
    }
    let rest = if shown.is_empty() { ". Its `start` applies again".into() } else { shown.concat() };
    let summary = format!("the offsets of {}, {} in total{rest}", pipeline.name, stored.len());
    let result = json!({ "deleted": stored.len(), "starts": places });
    options.change.apply(&selected, &edit, result, ["deleted", "would delete"], &summary).await
}

pub(super) async fn accept(change: &Change, registry: &Registry) -> Result<()> {
    let selected = SelectedPipeline::find(&change.pipeline_args, registry).await?;
    let summary = "the stored offsets as the newest. What was delivered after them is delivered again, and what the destination has lost before them is not";
    change.apply(&selected, &Edit::Accept, json!({}), ["accepted", "would accept"], summary).await
}

pub(super) async fn skip(options: &Skip, registry: &Registry) -> Result<()> {
    let selected = SelectedPipeline::find(&options.change.pipeline_args, registry).await?;
    let (pipeline, budget) = (selected.observer()?, Budget::new(PEEK_BYTES));
    let mut candidates = split_statuses(&pipeline).await?;
    candidates.retain(|status| {
        status.activity == Activity::Reading
            && status.is_listed
            && options.shard.as_ref().is_none_or(|name| **name == *status.split.name)
            && options
                .stream
                .as_ref()
                .is_none_or(|name| is_of_stream(&pipeline, &status.split, name))
    });
    if candidates.is_empty() {
        return Err(Error::reject(
            "no such shard is being read; `offsets show` lists those that are",
        ));
    }
    let (mut found, mut other) = (Vec::new(), None);
    for status in candidates {
        let Some(record) = peek(&pipeline, &status, &budget)
            .await
            .map_err(|error| error.context(&status.split))?
        else {
            continue;
        };
        match record_name(&record.origin) {
            next if options.record.as_ref().is_none_or(|wanted| *wanted == next) => {
                found.push((status, record))
            }
            next => other = Some(format!("the next record of {} is {next}", status.split)),
        }
        if let [(one, _), (other, _)] = &found[..] {
            let (one, other) = (&one.split, &other.split);
            return Err(Error::reject(format!(
                "at least {one} and {other} have unread records; choose with --shard, and perhaps --stream"
            )));
        }
    }
    let nothing = || {
        Error::fail(format!(
            "nothing was skipped: {}",
            other.unwrap_or("there is no unread record".into())
        ))
    };
    let (status, record) = found.pop().ok_or_else(nothing)?;
    let (split, name, position) = (
        &status.split,
        record_name(&record.origin),
        pipeline.source.position_after(&record.origin)?,
    );
    let mut result =
        shardgate_lines::letter_as_json(&DeadLetter::new(record.clone(), split.clone(), "skipped"));
    (result["record"], result["position"]) = (json!(name), position.clone());
    let summary = format!(
        "{}\n  {}",
        one_line(format_args!("the record {name} of {split}:")),
        contents(&record, usize::MAX)
    );
    let edit = Edit::Skip {
        at: record
            .timestamp
            .and_then(|millis| Timestamp::from_millisecond(millis).ok())
            .map(|at| at.min(Timestamp::now())),
        from: status.resumes_at().cloned(),
        to: Offset { split: split.clone(), place: Place::At(position) },
    };
    options.change.apply(&selected, &edit, result, ["skipped", "would skip"], &summary).await
}
