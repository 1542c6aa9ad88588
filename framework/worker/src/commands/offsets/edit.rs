//! `shardgate offsets reset`, `accept` and `skip`, and the steps that all edits of offsets share.

use std::sync::Arc;

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::{Budget, DeadLetter, Error, Registry, Result, Timestamp};
use shardgate_runtime::{Activity, Edit, Offset, Place, StillWanted};

use super::{PEEK_BYTES, is_of_stream, peek, standings};
use crate::cluster::Visitor;
use crate::commands::subject::{Subject, Which};
use crate::offsets::{in_words, persist, record_name};
use crate::terminal::{contents, one_line, print, remark};

#[derive(Args)]
pub(crate) struct Change {
    #[command(flatten)]
    pub which: Which,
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
        subject: &Subject<'_>,
        edit: &Edit,
        mut result: Value,
        verbs: [&str; 2],
        summary: &str,
    ) -> Result<()> {
        let visitor = Visitor::enter(&subject.worker).await?.map(Arc::new);
        let pipeline =
            if self.dry_run { subject.observer()? } else { subject.actor(visitor.clone())? };
        let name = &pipeline.name;
        // Fencing makes an edit safe in any case. But a running worker would undo the halt that the
        // edit relies on.
        let is_running = match visitor {
            Some(visitor) => visitor.finds_running(name).await,
            None => false,
        };
        let running = format!("a worker has the pipeline. First run: shardgate stop {name}");
        if is_running && !self.dry_run {
            return Err(Error::fail(running));
        }
        // Validate first, so that a refused edit creates no topic.
        persist(|| pipeline.try_out(edit)).await?;
        if !self.dry_run {
            let authority: StillWanted = Box::new(|| Box::pin(async { Ok(()) }));
            persist(|| pipeline.halt(edit, &authority)).await?;
        } else if is_running {
            remark("warning", running);
        }
        (result["pipeline"], result["dry_run"]) = (json!(name), json!(self.dry_run));
        if self.which.json {
            print(result)
        } else {
            print(format_args!("{} {summary}", verbs[usize::from(self.dry_run)]))
        }
        Ok(())
    }
}

pub(super) async fn reset(options: &Reset, registry: &Registry) -> Result<()> {
    let subject = Subject::find(&options.change.which, registry).await?;
    let pipeline = subject.starting_at(&options.to, "--to")?;
    let (mut places, mut shown) = (Vec::new(), Vec::new());
    let edit = if options.to == "start" {
        Edit::Reset
    } else {
        let starts = persist(|| pipeline.source.starts(&[])).await?;
        if starts.iter().any(|start| start.needs_stored) {
            return Err(Error::reject(
                "--to: `stored` is no place. To only delete the offsets, use `--to start`",
            ));
        }
        for start in &starts {
            let position = start.position.as_ref().map_or("its beginning".into(), in_words);
            if start.oldest > Some(Timestamp::now()) {
                remark(
                    "warning",
                    "that lies in the future, so all records until then are never delivered",
                );
            }
            let stream =
                if start.stream == "*" { "any stream that appears later" } else { &start.stream };
            shown.push(format!("\n  {}", one_line(format_args!("{stream} starts at {position}"))));
            places.push(json!({ "stream": start.stream, "position": start.position }));
        }
        Edit::Restart(starts)
    };
    let stored = persist(|| pipeline.standings(&[])).await?;
    if stored.iter().any(|standing| standing.has_state) {
        remark("warning", "the transforms' state goes too, with any records that they hold back");
    }
    let rest = if shown.is_empty() { ". Its `start` applies again".into() } else { shown.concat() };
    let summary = format!("the offsets of {}, {} in all{rest}", pipeline.name, stored.len());
    let result = json!({ "deleted": stored.len(), "starts": places });
    options.change.apply(&subject, &edit, result, ["deleted", "would delete"], &summary).await
}

pub(super) async fn accept(change: &Change, registry: &Registry) -> Result<()> {
    let subject = Subject::find(&change.which, registry).await?;
    let summary =
        "the stored offsets as the newest. What was delivered after them is delivered again";
    change.apply(&subject, &Edit::Accept, json!({}), ["accepted", "would accept"], summary).await
}

pub(super) async fn skip(options: &Skip, registry: &Registry) -> Result<()> {
    let subject = Subject::find(&options.change.which, registry).await?;
    let (pipeline, budget) = (subject.observer()?, Budget::new(PEEK_BYTES));
    let mut candidates = standings(&pipeline).await?;
    candidates.retain(|standing| {
        standing.activity == Activity::Reading
            && standing.is_listed
            && options.shard.as_ref().is_none_or(|name| **name == *standing.split.name)
            && options
                .stream
                .as_ref()
                .is_none_or(|name| is_of_stream(&pipeline, &standing.split, name))
    });
    if candidates.is_empty() {
        return Err(Error::reject(
            "no such shard is being read; `offsets show` lists those that are",
        ));
    }
    let (mut found, mut other) = (Vec::new(), None);
    for standing in candidates {
        let Some(record) = peek(&pipeline, &standing, &budget)
            .await
            .map_err(|error| error.context(&standing.split))?
        else {
            continue;
        };
        match record_name(&record.origin) {
            next if options.record.as_ref().is_none_or(|wanted| *wanted == next) => {
                found.push((standing, record))
            }
            next => other = Some(format!("the next record of {} is {next}", standing.split)),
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
    let (standing, record) = found.pop().ok_or_else(nothing)?;
    let (split, name, position) = (
        &standing.split,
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
        from: standing.resumes_at().cloned(),
        to: Offset { split: split.clone(), place: Place::At(position) },
    };
    options.change.apply(&subject, &edit, result, ["skipped", "would skip"], &summary).await
}
