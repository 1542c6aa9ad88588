//! Sets up logging, and changes log levels at run time.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::sync::{Mutex, OnceLock};

use shardgate_api::Timestamp;
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, Registry, reload};

use crate::cluster::lock;
use crate::terminal::LogWriter;

const MAX_LOGGERS: usize = 100;

static DEFAULT_LEVEL: OnceLock<&str> = OnceLock::new();

static FILTER: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

/// The levels that were set at run time, by logger, each with the time of the change.
static LEVELS: Mutex<BTreeMap<String, (LevelFilter, Timestamp)>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

/// RUST_LOG is applied on top of the default level, so a value that was meant for another program
/// does not silence the worker.
fn directives() -> Vec<String> {
    let given = std::env::var("RUST_LOG").unwrap_or_default();
    let set = lock(&LEVELS)
        .clone()
        .into_iter()
        .map(|(logger, (level, _))| format!("{logger}={level}").replacen("root=", "", 1));
    // The S3 client logs every retry of a call, but the final failure is reported anyway.
    [*DEFAULT_LEVEL.get().unwrap_or(&"info"), "object_store=warn"]
        .into_iter()
        .chain(given.split(','))
        .map(str::to_owned)
        .chain(set)
        .collect()
}

fn filter() -> EnvFilter {
    EnvFilter::builder().parse_lossy(directives().join(","))
}

/// Each logger's level, with the time of the change if it was set at run time. The level of `root`
/// applies to all loggers that are not listed.
pub(crate) fn levels() -> BTreeMap<String, (String, Option<Timestamp>)> {
    let levels = directives().into_iter().filter_map(|directive| {
        let (logger, level) = directive.split_once('=').unwrap_or(("root", &directive));
        let level: LevelFilter = level.parse().ok().filter(|_| !level.is_empty())?;
        Some((
            logger.to_owned(),
            (level.to_string().to_uppercase(), lock(&LEVELS).get(logger).map(|(_, at)| *at)),
        ))
    });
    levels.collect()
}

pub(crate) fn parse_level(level: &str) -> Option<LevelFilter> {
    let level = level.to_lowercase().replace("fatal", "error");
    level.parse().ok().filter(|_| level.starts_with(char::is_alphabetic))
}

pub(crate) fn is_logger(name: &str) -> bool {
    (1..=200).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:.-".contains(c))
}

pub(crate) fn set_level(logger: &str, level: &str) -> Result<(), &'static str> {
    let level =
        parse_level(level).filter(|_| is_logger(logger)).ok_or("no such logger or level")?;
    let mut levels = lock(&LEVELS);
    if levels.len() >= MAX_LOGGERS && !levels.contains_key(logger) {
        return Err("at most 100 loggers can have their own level");
    }
    levels.insert(logger.to_owned(), (level, Timestamp::now()));
    drop(levels);
    FILTER
        .get()
        .and_then(|handle| handle.reload(filter()).ok())
        .ok_or("this worker has its own logging setup, whose levels cannot be changed here")
}

/// Commands other than `run` log only warnings and errors, unless RUST_LOG asks for more.
pub(crate) fn start_logs(format: LogFormat, is_worker: bool) {
    let _ = DEFAULT_LEVEL.set(if is_worker { "info" } else { "warn" });
    let (levels, handle) = reload::Layer::new(filter());
    let _ = FILTER.set(handle);
    // The AWS libraries log tokens and record data. Their errors are returned to us anyway.
    let without_aws = filter_fn(|event| !event.target().starts_with("aws_"));
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(|| LogWriter)
        .with_target(false)
        .log_internal_errors(false);
    let logs = match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
    };
    // A custom worker may have set up its own logs.
    let _ = tracing_subscriber::registry().with(levels).with(without_aws).with(logs).try_init();
}
