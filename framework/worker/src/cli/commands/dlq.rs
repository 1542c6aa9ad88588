//! `shardgate dlq`: shows, replays and discards dead letters.

use std::collections::BTreeMap;
use std::sync::Arc;

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use shardgate_api::config::Moment;
use shardgate_api::{DeadLetter, Error, ErrorKind, Registry, Result, SplitId, StoredLetter};
use shardgate_runtime::{
    DeadLetterFilter, DeadLetterState, Pipeline, ReplayEvent, ReplayOptions, Replayed, origin_of,
};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::selection::{PipelineArgs, SelectedPipeline};
use super::time_range;
use crate::cluster::ReadOnlyClient;
use crate::offsets::with_retries;
use crate::terminal::{
    PREVIEW_BYTES, Progress, contents, one_line, print, print_stderr, try_print,
};

/// At most this many new rejections are printed. The new dead letters hold all the reasons.
const MAX_REASONS: usize = 10;

#[derive(Args)]
pub(crate) struct Selection {
    #[command(flatten)]
    pipeline_args: PipelineArgs,
    /// Only the dead letters whose reason contains this text, in any letter case.
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reason: Option<String>,
    /// Only the dead letters written at this time or later, such as `2026-01-31T08:00:00Z` or `2h ago`.
    #[arg(long, value_name = "TIME")]
    from: Option<Moment>,
    /// Only the dead letters written before this time.
    #[arg(long, value_name = "TIME")]
    to: Option<Moment>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Prints the dead letters that are waiting for a replay, and counts all selected dead letters.
    Show {
        #[command(flatten)]
        selection: Selection,
        /// Prints at most this many dead letters.
        #[arg(long, value_name = "COUNT", default_value_t = 100)]
        limit: usize,
        /// Also prints the dead letters that are no longer waiting, each with its outcome.
        #[arg(long)]
        all: bool,
    },
    /// Sends each dead letter once through the file's transforms into its sink. The pipeline may be
    /// running. Exits 1 if a dead letter is rejected again or cannot be replayed.
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// Only runs the transforms, and writes nothing.
        #[arg(long)]
        dry_run: bool,
        /// Also writes an upsert when the source can no longer tell whether a later record has
        /// superseded it.
        #[arg(long)]
        unchecked: bool,
        /// Discards the dead letters that cannot be replayed, so that they no longer wait.
        #[arg(long)]
        discard_unusable: bool,
        /// Also replays the dead letters that were discarded.
        #[arg(long)]
        include_discarded: bool,
    },
    /// Marks waiting dead letters as discarded, so that replays skip them. Nothing is deleted.
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Discards every waiting dead letter.
        #[arg(long, conflicts_with_all = ["reason", "from", "to"])]
        all: bool,
        /// Only counts the dead letters that would be discarded.
        #[arg(long)]
        dry_run: bool,
    },
}

pub(crate) async fn run(command: Command, registry: &Registry) -> Result<()> {
    let (Command::Show { selection, .. }
    | Command::Replay { selection, .. }
    | Command::Discard { selection, .. }) = &command;
    let (from, to) = time_range(selection.from, selection.to)?;
    let filter = DeadLetterFilter { reason: selection.reason.clone(), from, to };
    if matches!(command, Command::Discard { all: false, .. })
        && filter.reason.is_none()
        && from.or(to).is_none()
    {
        return Err(Error::reject(
            "choose the dead letters with --reason, --from or --to, or pass --all",
        ));
    }
    let mut selected = SelectedPipeline::find(&selection.pipeline_args, registry).await?;
    let mut client = selected.find_earlier_names().await?;
    let (pipeline, json) = (selected.observer()?, selection.pipeline_args.json);
    if !pipeline.keeps_dead_letters {
        return Err(Error::reject(format!(
            "{} keeps no dead letters: its `errors` section has no dead-letter topic, table or path",
            pipeline.name
        )));
    }
    let options = match command {
        Command::Show { limit, all, .. } => {
            return show(&pipeline, &filter, limit, all, json).await;
        }
        Command::Replay { dry_run, unchecked, discard_unusable, include_discarded, .. } => {
            ReplayOptions {
                filter,
                is_dry_run: dry_run,
                writes_unchecked: unchecked,
                discards_unusable: discard_unusable,
                includes_discarded: include_discarded,
                discards_all: false,
            }
        }
        Command::Discard { dry_run, .. } => ReplayOptions {
            filter,
            is_dry_run: dry_run,
            discards_all: true,
            ..ReplayOptions::default()
        },
    };
    if options.is_dry_run {
        return replay(&pipeline, &options, json).await;
    }
    if client.is_none() {
        client = ReadOnlyClient::connect(&selected.worker).await?.map(Arc::new);
    }
    if !options.discards_all && pipeline.sink.replaces_when_published() {
        let is_in_cluster = match &client {
            Some(client) => client.is_running(&pipeline.name).await,
            None => false,
        };
        if is_in_cluster || pipeline.store.has_running_task().await? {
            return Err(Error::reject(format!(
                "with this sink, a replay could overwrite what a task writes meanwhile. First run: shardgate stop {}",
                pipeline.name
            )));
        }
    }
    let actor = selected.actor(client)?;
    // Use the observer's source, which takes no subscription away from a running task.
    replay(&Pipeline { source: pipeline.source, ..actor }, &options, json).await
}

fn split_of(letter: &StoredLetter) -> SplitId {
    let [stream, split] =
        ["shardgate.stream", "shardgate.split"].map(|name| letter.detail(name).unwrap_or_default());
    SplitId::new(stream, split)
}

/// Describes where the dead letter's record is in the source.
fn source_of(pipeline: &Pipeline, letter: &StoredLetter) -> String {
    let at = origin_of(letter).map(|origin| format!(" at {}", pipeline.source.describe(&origin)));
    one_line(format_args!("{}{}", split_of(letter), at.unwrap_or_default()))
}

/// The same JSON as in a dead-letter file, with additional fields.
fn to_json(stored: &StoredLetter) -> Value {
    let reason = stored.detail("__connect.errors.exception.message").unwrap_or_default();
    let mut letter = DeadLetter::new(stored.record.clone(), split_of(stored), reason);
    letter.position =
        stored.detail("shardgate.position").and_then(|text| serde_json::from_str(text).ok());
    letter.details.clone_from(&stored.details);
    let mut json = shardgate_lines::letter_as_json(&letter);
    (json["shelf"], json["number"], json["written"]) =
        (json!(stored.shelf), json!(stored.number), json!(stored.written));
    json
}

fn state_name(state: DeadLetterState) -> &'static str {
    match state {
        DeadLetterState::Waiting => "waiting",
        DeadLetterState::Replayed => "replayed",
        DeadLetterState::RejectedAgain => "rejected again",
        DeadLetterState::Superseded => "superseded",
        DeadLetterState::Discarded => "discarded",
        DeadLetterState::Handled => "handled",
    }
}

async fn show(
    pipeline: &Pipeline,
    filter: &DeadLetterFilter,
    limit: usize,
    all: bool,
    json: bool,
) -> Result<()> {
    let mut letters = with_retries(|| pipeline.letters()).await?;
    let (mut counts, mut shown) = (BTreeMap::<_, usize>::new(), 0);
    let mut unselected = 0;
    if letters.has_hidden_output {
        print_stderr(
            "warning",
            "a replay's output is committed, and may still be hidden. Unless it is running, run `dlq replay` again",
        );
    }
    while let Some((letter, state)) = letters.next().await? {
        if !filter.selects(&letter) {
            unselected += 1;
            continue;
        }
        *counts.entry(state_name(state)).or_default() += 1;
        if shown == limit || state != DeadLetterState::Waiting && !all {
            continue;
        }
        shown += 1;
        let printed = if json {
            let mut line = to_json(&letter);
            line["replayed"] = (state == DeadLetterState::Replayed).into();
            line["state"] = json!(state);
            try_print(line)
        } else {
            let reason =
                one_line(letter.detail("__connect.errors.exception.message").unwrap_or_default());
            let by = one_line(letter.detail("shardgate.rejected_by").unwrap_or_default());
            let omitted = letter
                .detail("shardgate.omitted")
                .map(|parts| one_line(format_args!("  (stored without its {parts})")));
            try_print(format_args!(
                "{:.3}  {:<8}  {}\n  rejected by {by}: {reason}\n  {}{}",
                letter.written,
                state_name(state),
                source_of(pipeline, &letter),
                contents(&letter.record, PREVIEW_BYTES),
                omitted.unwrap_or_default(),
            ))
        };
        if printed.is_err() {
            return Ok(());
        }
    }
    let [waiting, replayed] = [DeadLetterState::Waiting, DeadLetterState::Replayed]
        .map(|state| counts.remove(state_name(state)).unwrap_or(0));
    let others: String = counts.iter().map(|(state, count)| format!("{count} {state}, ")).collect();
    let mut summary = format!("{waiting} waiting, {replayed} replayed, {others}{shown} shown");
    if unselected > 0 {
        summary += &format!(". The filter leaves out {unselected} more");
    }
    if json {
        print_stderr("note", summary)
    } else {
        print(summary)
    }
    Ok(())
}

/// Counting takes a pass over the dead letters, so it is done only for a terminal.
async fn start_progress(pipeline: &Pipeline, options: &ReplayOptions) -> Result<Progress> {
    let mut count = 0;
    if Progress::is_visible() {
        let mut letters = with_retries(|| pipeline.letters()).await?;
        while let Some((letter, state)) = letters.next().await? {
            count += u64::from(options.selects(&letter, state));
        }
    }
    Ok(Progress::start(if options.discards_all { "discarding" } else { "replaying" }, count))
}

async fn replay(pipeline: &Pipeline, options: &ReplayOptions, json: bool) -> Result<()> {
    let progress = start_progress(pipeline, options).await?;
    let dry_run = options.is_dry_run;
    let (mut total, mut reasons, mut unusable_letters) = (Replayed::default(), 0, Vec::new());
    let mut on_event = |event: ReplayEvent<'_>| match event {
        ReplayEvent::Handled => progress.advance(),
        ReplayEvent::Checking => print_stderr(
            "note",
            "reading the source from the oldest dead letter on, so that no dead letter overwrites newer data",
        ),
        ReplayEvent::Superseded(_) if json => {}
        ReplayEvent::Superseded(letter) => print(format_args!(
            "the dead letter from {} is superseded by a later record of its key",
            source_of(pipeline, letter)
        )),
        ReplayEvent::Unusable(letter, why) if json => {
            let split = split_of(letter);
            let position = letter
                .detail("shardgate.position")
                .and_then(|text| serde_json::from_str::<Value>(text).ok());
            unusable_letters.push(json!({ "stream": split.stream, "split": split.name, "position": position, "reason": why }));
        }
        ReplayEvent::Unusable(letter, why) => print(format_args!(
            "cannot replay the dead letter from {}: {}",
            source_of(pipeline, letter),
            one_line(why)
        )),
        ReplayEvent::Rejected(split, origin, reason) => {
            reasons += 1;
            if reasons <= MAX_REASONS {
                print_stderr(
                    "warning",
                    one_line(format_args!(
                        "the record at {} of {split} is rejected again: {reason}",
                        pipeline.source.describe(origin)
                    )),
                );
            }
        }
    };
    let (stop, mut interrupt) =
        (CancellationToken::new(), signal(SignalKind::interrupt()).map_err(Error::fail)?);
    let second_interrupt = async {
        interrupt.recv().await;
        stop.cancel();
        interrupt.recv().await
    };
    let done = tokio::select! {
        done = pipeline.replay(options, &stop, &mut total, &mut on_event) => done,
        _ = second_interrupt => Err(Error::fail("interrupted")),
    };
    drop(progress);
    let Replayed { letters, delivered, rejected, superseded, unusable, discarded } = total;
    if options.discards_all {
        match (json, dry_run) {
            (true, _) => print(json!({ "dry_run": dry_run, "discarded": discarded })),
            (false, true) => print(format_args!("would discard {discarded} dead letters")),
            (false, false) => print(format_args!("discarded {discarded} dead letters")),
        }
    } else if json {
        print(
            json!({ "dry_run": dry_run, "letters": letters, "delivered": delivered, "rejected": rejected, "superseded": superseded, "unusable": unusable_letters }),
        );
    } else if done.is_ok() || letters > 0 {
        let (verb, event) = if dry_run {
            ("would replay", "would go to the sink, which was not contacted")
        } else {
            ("replayed", "delivered")
        };
        let others = [(unusable, "cannot be replayed"), (superseded, "are superseded")].into_iter();
        let others = others.filter(|(count, _)| *count > 0);
        let others: String = others.map(|(count, text)| format!(". {count} more {text}")).collect();
        print(format_args!(
            "{verb} {letters} letters: {delivered} records {event}, {rejected} rejected again{others}"
        ));
    }
    done.map_err(|error| {
        if error.kind() == ErrorKind::Fail && !stop.is_cancelled() {
            return error;
        }
        Error::fail(format!("{error}. Run it again: it continues after the last commit"))
    })?;
    match (rejected, unusable) {
        (_, 1..) if !options.discards_unusable => Err(Error::fail(
            "some dead letters cannot be replayed, and stay waiting. --discard-unusable discards them",
        )),
        (1.., _) if dry_run => Err(Error::fail("some records would be rejected again")),
        (1.., _) => Err(Error::fail(
            "some records are rejected again, and wait as new dead letters. `dlq discard` dismisses them",
        )),
        _ => Ok(()),
    }
}
