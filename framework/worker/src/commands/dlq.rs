//! `shardgate dlq`.

use clap::Subcommand;
use serde_json::{Value, json};
use shardgate_api::{DeadLetter, Error, Registry, Result, SplitId, StoredLetter};
use shardgate_runtime::{Fate, Pipeline, Replayed, origin_of};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::subject::{Subject, Which};
use crate::offsets::persist;
use crate::terminal::{GLANCE, contents, one_line, print, remark, try_print};

/// So many reasons for a new rejection are printed. The letters have all.
const MOST_REASONS: usize = 10;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Prints the dead letters that are not replayed yet, and counts all.
    Show {
        #[command(flatten)]
        which: Which,
        /// Prints at most this many.
        #[arg(long, value_name = "COUNT", default_value_t = 100)]
        limit: usize,
        /// Also prints those that are replayed.
        #[arg(long)]
        all: bool,
    },
    /// Sends dead letters through the file's transforms into its sink, each once. The pipeline may be running.
    Replay {
        #[command(flatten)]
        which: Which,
        /// Only runs the transforms, and writes nothing.
        #[arg(long)]
        dry_run: bool,
    },
}

pub(crate) async fn run(command: Command, registry: &Registry) -> Result<()> {
    let (Command::Show { which, .. } | Command::Replay { which, .. }) = &command;
    let subject = Subject::find(which, registry).await?;
    let is_actor = matches!(command, Command::Replay { dry_run: false, .. });
    let pipeline = if is_actor { subject.actor()? } else { subject.observer()? };
    if !pipeline.keeps_dead_letters {
        return Err(Error::reject(format!(
            "{} keeps no dead letters: its `errors` name no place for them",
            pipeline.name
        )));
    }
    match command {
        Command::Show { ref which, limit, all } => show(&pipeline, limit, all, which.json).await,
        Command::Replay { ref which, dry_run } => replay(&pipeline, dry_run, which.json).await,
    }
}

fn split_of(letter: &StoredLetter) -> SplitId {
    let [stream, split] =
        ["shardgate.stream", "shardgate.split"].map(|name| letter.detail(name).unwrap_or_default());
    SplitId::new(stream, split)
}

/// Where its record is in the source.
fn source_of(pipeline: &Pipeline, letter: &StoredLetter) -> String {
    let at = origin_of(letter).map(|origin| format!(" at {}", pipeline.source.describe(&origin)));
    one_line(format_args!("{}{}", split_of(letter), at.unwrap_or_default()))
}

/// As in a file of dead letters, with more fields.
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

async fn show(pipeline: &Pipeline, limit: usize, all: bool, json: bool) -> Result<()> {
    let (mut letters, [mut waiting, mut replayed, mut shown]) =
        (persist(|| pipeline.letters()).await?, [0; 3]);
    if letters.has_hidden_output {
        remark(
            "warning",
            "a replay's output is committed, and may still be hidden. Unless it is running, run `dlq replay` again",
        );
    }
    while let Some((letter, is_replayed)) = letters.next().await? {
        *(if is_replayed { &mut replayed } else { &mut waiting }) += 1;
        if shown == limit || is_replayed && !all {
            continue;
        }
        shown += 1;
        let printed = if json {
            let mut line = to_json(&letter);
            line["replayed"] = is_replayed.into();
            try_print(line)
        } else {
            let reason =
                one_line(letter.detail("__connect.errors.exception.message").unwrap_or_default());
            let by = one_line(letter.detail("shardgate.rejected_by").unwrap_or_default());
            let omitted = letter
                .detail("shardgate.omitted")
                .map(|parts| one_line(format_args!("  (stored without its {parts})")));
            try_print(format_args!(
                "{:.3}  {}{}\n  rejected by {by}: {reason}\n  {}{}",
                letter.written,
                if is_replayed { "replayed  " } else { "waiting   " },
                source_of(pipeline, &letter),
                contents(&letter.record, GLANCE),
                omitted.unwrap_or_default(),
            ))
        };
        if printed.is_err() {
            return Ok(());
        }
    }
    let summary = format!("{waiting} waiting, {replayed} replayed, {shown} shown");
    if json {
        remark("note", summary)
    } else {
        print(summary)
    }
    Ok(())
}

async fn replay(pipeline: &Pipeline, dry_run: bool, json: bool) -> Result<()> {
    let (mut total, mut reasons, mut passed) = (Replayed::default(), 0, Vec::new());
    let mut tell = |fate: Fate<'_>| match fate {
        Fate::Unusable(letter, why) if json => {
            let split = split_of(letter);
            let position = letter
                .detail("shardgate.position")
                .and_then(|text| serde_json::from_str::<Value>(text).ok());
            passed.push(json!({ "stream": split.stream, "split": split.name, "position": position, "reason": why }));
        }
        Fate::Unusable(letter, why) => print(format_args!(
            "cannot replay the letter from {}: {why}",
            source_of(pipeline, letter)
        )),
        Fate::Rejected(split, origin, reason) => {
            reasons += 1;
            if reasons <= MOST_REASONS {
                remark(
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
        done = pipeline.replay(dry_run, &stop, &mut total, &mut tell) => done,
        _ = second_interrupt => Err(Error::fail("interrupted")),
    };
    let Replayed { letters, delivered, rejected, unusable } = total;
    if json {
        print(
            json!({ "dry_run": dry_run, "letters": letters, "delivered": delivered, "rejected": rejected, "unusable": passed }),
        );
    } else if done.is_ok() || letters > 0 {
        let (verb, fate) = if dry_run {
            ("would replay", "go to the sink, which is not asked")
        } else {
            ("replayed", "delivered")
        };
        print(format_args!(
            "{verb} {letters} letters: {delivered} records {fate}, {rejected} set aside again. {unusable} more cannot be replayed"
        ));
    }
    done.map_err(|error| {
        Error::fail(format!("{error}. Run it again: it goes on after what is committed"))
    })
}
