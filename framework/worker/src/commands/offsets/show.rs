//! `shardgate offsets show`: prints each split's state, position and lag.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use shardgate_api::{Budget, Registry, Result, Timestamp};
use shardgate_runtime::{Activity, Pipeline, SplitStatus};

use super::{PEEK_BYTES, peek};
use crate::commands::subject::{Subject, Which};
use crate::offsets::{in_words, persist, record_name};
use crate::terminal::{one_line, print, remark, table};

const PEEKS_AT_ONCE: usize = 64;

/// Splits that are deeper in the tree than this are not indented further.
const DEEPEST: usize = 8;

/// The next unread record of a split, according to the source.
#[derive(Default)]
struct Outlook {
    next_record: Option<String>,
    /// The age of that record, or zero if there is no unread record.
    lag_seconds: Option<i64>,
    error: Option<String>,
}

pub(super) async fn run(which: &Which, registry: &Registry) -> Result<()> {
    let pipeline = Subject::find(which, registry).await?.observer()?;
    let listing = pipeline.source.splits().await.unwrap_or_else(|error| {
        remark("warning", format_args!("only what is stored is shown: {error}"));
        Vec::new()
    });
    let (all, budget) = (persist(|| pipeline.standings(&listing)).await?, Budget::new(PEEK_BYTES));
    let outlooks = stream::iter(&all).map(|standing| look_ahead(&pipeline, standing, &budget));
    let rows: Vec<_> =
        all.iter().zip(outlooks.buffered(PEEKS_AT_ONCE).collect::<Vec<_>>().await).collect();
    if which.json {
        let split = |(standing, outlook): &(&SplitStatus, Outlook)| {
            let SplitStatus { split, parents, activity, task, position, start, is_listed, .. } =
                standing;
            json!({
                "stream": split.stream, "split": split.name, "parents": parents, "state": activity, "task": task, "listed": is_listed,
                "position": position, "start": start, "next_record": outlook.next_record, "lag_seconds": outlook.lag_seconds, "error": outlook.error,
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
    for (standing, outlook) in &rows {
        outlook.error.iter().for_each(|error| {
            remark("warning", one_line(format_args!("{}: {error}", standing.split.name)))
        });
    }
    if all.iter().all(|standing| standing.activity == Activity::New) {
        print(format_args!("{} has no offsets, so its `start` applies", pipeline.name));
    }
    Ok(())
}

async fn look_ahead(pipeline: &Pipeline, standing: &SplitStatus, budget: &Budget) -> Outlook {
    if standing.activity != Activity::Reading || !standing.is_listed {
        return Outlook::default();
    }
    match peek(pipeline, standing, budget).await {
        Ok(Some(record)) => Outlook {
            lag_seconds: record.timestamp.map(|millis| {
                Timestamp::now().as_millisecond().saturating_sub(millis).max(0) / 1000
            }),
            next_record: Some(record_name(&record.origin)),
            error: None,
        },
        Ok(None) => Outlook { lag_seconds: Some(0), ..Outlook::default() },
        Err(error) => Outlook { error: Some(error.to_string()), ..Outlook::default() },
    }
}

/// Formats the splits of one stream as a table, with each split below its first parent.
fn tree(pipeline: &Pipeline, rows: &[(&SplitStatus, Outlook)]) -> String {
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
    while let Some((depth, (standing, outlook))) = stack.pop() {
        let branch = if depth == 0 {
            String::new()
        } else {
            format!("{}└ ", "  ".repeat(depth.min(DEEPEST) - 1))
        };
        lines.push(vec![
            format!("{branch}{}", standing.split.name),
            json!(standing.activity).as_str().unwrap_or_default().to_owned(),
            standing.task.to_string(),
            match (outlook.lag_seconds, &outlook.next_record) {
                (Some(_), None) => "caught up".into(),
                (Some(seconds), _) => {
                    format!("{}h {:02}m {:02}s", seconds / 3600, seconds / 60 % 60, seconds % 60)
                }
                (None, _) if outlook.error.is_some() => "unknown".into(),
                (None, next) => next.as_ref().map_or("", |_| "behind").into(),
            },
            notes(standing).join("; "),
        ]);
        stack.extend(
            below
                .remove(&Some(&*standing.split.name))
                .into_iter()
                .flatten()
                .map(|row| (depth + 1, row)),
        );
    }
    table(&lines)
}

fn notes(standing: &SplitStatus) -> Vec<String> {
    let position = match standing {
        SplitStatus { activity: Activity::Ended | Activity::New, .. } => None,
        SplitStatus { position: Some(position), .. } => Some(in_words(position)),
        SplitStatus { start: Some(start), .. } => {
            Some(format!("the stream's start, {}", in_words(start)))
        }
        _ => Some("its beginning".into()),
    };
    let merged = (standing.parents.len() > 1)
        .then(|| format!("merged from {}", standing.parents.join(" and ")));
    let unlisted = (!standing.is_listed).then(|| "not listed".into());
    [position, merged, unlisted].into_iter().flatten().collect()
}
