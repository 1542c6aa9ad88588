//! `shardgate tap`: runs the pipeline as one task, with checkpoints in memory and a sink that
//! prints.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clap::Args;
use shardgate_api::{
    AnySink, CheckpointStore, Claim, DeadLetter, Entry, EntryTable, Error, Holder, Record,
    Registry, Rejected, Result, TableLog, Timestamp, Transaction, TransactionalSink, async_trait,
};
use shardgate_lines::Format;
use shardgate_runtime::{Memory, Pipeline, Runner, TaskState, TaskStatus};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::selection::{PipelineArgs, SelectedPipeline};
use crate::cluster::lock;
use crate::offsets::with_retries;
use crate::telemetry;
use crate::terminal::{PREVIEW_BYTES, contents, one_line, print_stderr, try_print};

const COMMIT_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    pipeline_args: PipelineArgs,
    /// Shows records as they are before the transforms.
    #[arg(long)]
    before: bool,
    /// Where to start: any value of the source's `start` key, or `start` for the value in the file
    /// [default: latest].
    #[arg(long, value_name = "START")]
    from: Option<String>,
    /// Where to stop: any value of the source's `end` key, or `end` for the value in the file
    /// [default: the file's `end` with `--from start`, and otherwise none].
    #[arg(long, value_name = "END")]
    to: Option<String>,
    /// Ends after this many records [default: at Ctrl-C].
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
}

pub(crate) async fn run(options: Options, registry: &Registry) -> Result<()> {
    let selected = SelectedPipeline::find(&options.pipeline_args, registry).await?;
    let from = options.from.as_deref().unwrap_or(if selected.source_has("start") {
        "latest"
    } else {
        "start"
    });
    let real = selected.between(from, "--from", options.to.as_deref())?;
    // Fail now if the source is missing or unreachable. A task would keep waiting for it.
    with_retries(|| real.source.splits()).await?;
    // Silence the warning that rejected records go to the dead-letter queue. Here they are only
    // printed.
    let _ = telemetry::set_level("shardgate_runtime::task::writer", "error");
    if options.from.is_none() && selected.source_has("start") {
        print_stderr("note", "waiting for new records; `--from '1h ago'` shows older ones");
    }
    let stop = CancellationToken::new();
    let tap = Arc::new(Tap(Arc::new(TapState {
        real: real.sink.clone(),
        json: options.pipeline_args.json,
        verdict: if real.keeps_dead_letters { "REJECTED" } else { "REJECTED, WOULD STOP THE TASK" },
        pending: Mutex::default(),
        left: Mutex::new(options.limit.unwrap_or(u64::MAX)),
        stop: stop.clone(),
        table: Mutex::default(),
        commits: watch::Sender::new(()),
    })));
    let changed = Arc::new(Notify::new());
    let status = Arc::new(TaskStatus::new(&real.name, 0, Arc::clone(&changed)));
    let finished = async {
        while status.get().0 != TaskState::Finished {
            changed.notified().await;
        }
    };
    let pipeline = Pipeline {
        tasks: 1,
        former: None,
        commit_interval: COMMIT_INTERVAL,
        transforms: if options.before { Arc::default() } else { real.transforms },
        keeps_dead_letters: true,
        max_rejected_share: 1.0,
        sink: AnySink::Transactional(Arc::clone(&tap) as _),
        store: tap,
        ..real
    };
    let runner = Runner::new(
        pipeline,
        Memory::new(selected.worker.memory_limit.0),
        Box::new(|| Box::pin(async { Ok(()) })),
    );
    tokio::select! {
        () = runner.run(&status, true, &stop) => {}
        () = stop.cancelled() => {}
        () = finished => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    match status.get() {
        (TaskState::Failed, _) => Err(Error::fail("the pipeline would stop here")),
        _ => Ok(()),
    }
}

struct Tap(Arc<TapState>);

struct TapState {
    real: AnySink,
    json: bool,
    verdict: &'static str,
    /// The records to print at the next flush, each with its reason if it was rejected.
    pending: Mutex<Vec<(Record, Option<String>)>>,
    /// How many more records to print.
    left: Mutex<u64>,
    stop: CancellationToken,
    table: Mutex<Table>,
    commits: watch::Sender<()>,
}

#[derive(Default)]
struct Table {
    last: i64,
    numbers: BTreeMap<Vec<u8>, i64>,
    rows: BTreeMap<i64, Entry>,
}

impl Tap {
    /// Prints `lines`, blocking while the reader of stdout is slow. A closed pipe stops the tap.
    fn show(&self, lines: impl Iterator<Item = String>) {
        let mut left = lock(&self.0.left);
        for line in lines.take((*left).try_into().unwrap_or(usize::MAX)) {
            *left = if try_print(line).is_ok() { left.saturating_sub(1) } else { 0 };
        }
        if *left == 0 {
            self.0.stop.cancel();
        }
    }

    fn line(&self, record: &Record, reason: Option<&str>) -> String {
        if !self.0.json {
            let time = record.timestamp.and_then(|millis| Timestamp::from_millisecond(millis).ok());
            let time = time.map(|time| format!("{time:.3}  ")).unwrap_or_default();
            let place = reason
                .map_or(record.topic.as_deref().unwrap_or_default().into(), |reason| {
                    format!("{} ({reason})", self.0.verdict)
                });
            return format!("{time}{}  {}", one_line(place), contents(record, PREVIEW_BYTES));
        }
        let mut line = Vec::new();
        let _ = Format::Envelope.write(record, &mut line);
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        match reason {
            Some(reason) => {
                format!(r#"{{"rejected":{},{}"#, serde_json::Value::from(reason), &line[1..])
            }
            None => line.into(),
        }
    }
}

#[async_trait]
impl CheckpointStore for Tap {
    async fn set_up(&self) -> Result<()> {
        Ok(())
    }

    async fn claim(&self, _: Holder) -> Result<Claim> {
        let log = TableLog::new(Arc::new(Self(Arc::clone(&self.0))), self.0.commits.subscribe());
        Ok(Claim::new(Box::new(Self(Arc::clone(&self.0))), Box::new(log)))
    }

    /// There is nothing to fence: the only task has already dropped its earlier claim.
    async fn fence(&self, _: Holder) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl TransactionalSink for Tap {
    fn default_commit_interval(&self) -> Duration {
        COMMIT_INTERVAL
    }

    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        match &self.0.real {
            AnySink::Transactional(sink) => sink.topic_for(labels).await,
            AnySink::Separate(_) => Ok(None),
        }
    }
}

#[async_trait]
impl EntryTable for Tap {
    async fn rows(&self, after: i64, limit: usize) -> Result<Vec<(i64, Entry)>> {
        Ok(lock(&self.0.table)
            .rows
            .range(after + 1..)
            .take(limit)
            .map(|(number, entry)| (*number, entry.clone()))
            .collect())
    }
}

#[async_trait]
impl Transaction for Tap {
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        lock(&self.0.pending).extend(records.into_iter().map(|record| (record, None)));
        Ok(Vec::new())
    }

    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        lock(&self.0.pending)
            .extend(letters.into_iter().map(|letter| (letter.record, Some(letter.reason))));
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let mut pending = std::mem::take(&mut *lock(&self.0.pending));
        // Dead letters arrive after the other records of their page. Offsets are numbers, so
        // sorting by length and then by digits restores the order.
        if pending.iter().any(|(_, reason)| reason.is_some()) {
            pending.sort_by_cached_key(|(Record { origin, .. }, _)| {
                (origin.offset.len(), origin.offset.clone(), origin.part)
            });
        }
        self.show(pending.iter().map(|(record, reason)| self.line(record, reason.as_deref())));
        Ok(())
    }

    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()> {
        let Table { last, numbers, rows } = &mut *lock(&self.0.table);
        for entry in checkpoint {
            numbers.remove(&entry.key).and_then(|old| rows.remove(&old));
            if entry.value.is_some() {
                *last += 1;
                numbers.insert(entry.key.clone(), *last);
                rows.insert(*last, entry);
            }
        }
        self.0.commits.send_replace(());
        Ok(())
    }
}
