//! `shardgate offsets show`: prints each split's state, position and lag.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use shardgate_api::{Budget, Registry, Result, Timestamp};
use shardgate_runtime::{Activity, Pipeline, SplitStatus};

use super::{PEEK_BYTES, peek};
use crate::cli::commands::selection::{PipelineArgs, SelectedPipeline};
use crate::offsets::{describe_position, record_name, with_retries};
use crate::terminal::{one_line, print, print_stderr, table};

const MAX_CONCURRENT_PEEKS: usize = 64;

/// Splits that are deeper in the tree than this are not indented further.
const MAX_INDENT_DEPTH: usize = 8;

/// The next unread record of a split, according to the source.
#[derive(Default)]
struct Backlog {
    next_record: Option<String>,
    /// The age of that record, or zero if there is no unread record.
    lag_seconds: Option<i64>,
    error: Option<String>,
}

pub(super) async fn run(pipeline_args: &PipelineArgs, registry: &Registry) -> Result<()> {
    let pipeline = SelectedPipeline::find(pipeline_args, registry).await?.observer()?;
    let listing = pipeline.source.splits().await.unwrap_or_else(|error| {
        print_stderr("warning", format_args!("showing only the stored offsets: {error}"));
        Vec::new()
    });
    let (all, budget) =
        (with_retries(|| pipeline.standings(&listing)).await?, Budget::new(PEEK_BYTES));
    let backlogs = stream::iter(&all).map(|status| read_backlog(&pipeline, status, &budget));
    let rows: Vec<_> =
        all.iter().zip(backlogs.buffered(MAX_CONCURRENT_PEEKS).collect::<Vec<_>>().await).collect();
    if pipeline_args.json {
        let split = |(status, backlog): &(&SplitStatus, Backlog)| {
            let SplitStatus { split, parents, activity, task, position, start, is_listed, .. } =
                status;
            json!({
                "stream": split.stream, "split": split.name, "parents": parents, "state": activity, "task": task, "listed": is_listed,
                "position": position, "start": start, "next_record": backlog.next_record, "lag_seconds": backlog.lag_seconds, "error": backlog.error,
            })
        };
        print(
            json!({ "pipeline": pipeline.name, "splits": Value::from_iter(rows.iter().map(split)) }),
        );
        return Ok(());
    }
    for rows in rows.chunk_by(|a, b| a.0.split.stream == b.0.split.stream) {
        print(format_args!("{}\n{}\n", one_line(&rows[0].0.split.stream), tree(&pipeline, rows)));
    }
    for (status, backlog) in &rows {
        backlog.error.iter().for_each(|error| {
            print_stderr("warning", one_line(format_args!("{}: {error}", status.split.name)))
        });
    }
    if all.iter().all(|status| status.activity == Activity::New) {
        print(format_args!("{} has no offsets, so its `start` applies", pipeline.name));
    }
    Ok(())
}

async fn read_backlog(pipeline: &Pipeline, status: &SplitStatus, budget: &Budget) -> Backlog {
    if status.activity != Activity::Reading || !status.is_listed {
        return Backlog::default();
    }
    match peek(pipeline, status, budget).await {
        Ok(Some(record)) => Backlog {
            lag_seconds: record.timestamp.map(|millis| {
                Timestamp::now().as_millisecond().saturating_sub(millis).max(0) / 1000
            }),
            next_record: Some(record_name(&record.origin)),
            error: None,
        },
        Ok(None) => Backlog { lag_seconds: Some(0), ..Backlog::default() },
        Err(error) => Backlog { error: Some(error.to_string()), ..Backlog::default() },
    }
}

/// Formats the splits of one stream as a table, with each split below its first parent.
fn tree(pipeline: &Pipeline, rows: &[(&SplitStatus, Backlog)]) -> String {
    let is_known =
        |name: &&str| rows.binary_search_by(|(other, _)| (*other.split.name).cmp(name)).is_ok();
    let mut below = BTreeMap::<Option<&str>, Vec<_>>::new();
    for row in rows {
        below.entry(row.0.parents.iter().map(|name| &**name).find(is_known)).or_default().push(row);
    }
    // Sort by length first, so that numeric names such as partitions are in numeric order.
    below.values_mut().for_each(|rows| {
        rows.sort_by_key(|row| std::cmp::Reverse((row.0.split.name.len(), &row.0.split.name)))
    });
    let kind = pipeline.source.label_names().get(1).unwrap_or(&"split").to_uppercase();
    let mut lines = vec![[&*kind, "STATE", "TASK", "LAG", "POSITION"].map(str::to_owned).to_vec()];
    let mut stack: Vec<_> = below.remove(&None).into_iter().flatten().map(|row| (0, row)).collect();
    while let Some((depth, (status, backlog))) = stack.pop() {
        let branch = if depth == 0 {
            String::new()
        } else {
            format!("{}└ ", "  ".repeat(depth.min(MAX_INDENT_DEPTH) - 1))
        };
        lines.push(vec![
            format!("{branch}{}", status.split.name),
            json!(status.activity).as_str().unwrap_or_default().to_owned(),
            status.task.to_string(),
            match (backlog.lag_seconds, &backlog.next_record) {
                (Some(_), None) => "caught up".into(),
                (Some(seconds), _) => {
                    format!("{}h {:02}m {:02}s", seconds / 3600, seconds / 60 % 60, seconds % 60)
                }
                (None, _) if backlog.error.is_some() => "unknown".into(),
                (None, next) => next.as_ref().map_or("", |_| "behind").into(),
            },
            notes(status).join("; "),
        ]);
        stack.extend(
            below
                .remove(&Some(&*status.split.name))
                .into_iter()
                .flatten()
                .map(|row| (depth + 1, row)),
        );
    }
    table(&lines)
}

fn notes(status: &SplitStatus) -> Vec<String> {
    let position = match status {
        SplitStatus { activity: Activity::Ended | Activity::New, .. } => None,
        SplitStatus { position: Some(position), .. } => Some(describe_position(position)),
        SplitStatus { start: Some(start), .. } => {
            Some(format!("the stream's start, {}", describe_position(start)))
        }
        _ => Some("its beginning".into()),
    };
    let merged =
        (status.parents.len() > 1).then(|| format!("merged from {}", status.parents.join(" and ")));
    let unlisted = (!status.is_listed).then(|| "not listed".into());
    [position, merged, unlisted].into_iter().flatten().collect()
}
