//! The commands, one module each. An error of the kind `Reject` means bad usage or configuration.

pub(crate) mod check;
pub(crate) mod client;
pub(crate) mod convert;
pub(crate) mod demo;
pub(crate) mod dlq;
pub(crate) mod init;
pub(crate) mod list;
pub(crate) mod offsets;
mod reference;
pub(crate) mod resources;
pub(crate) mod run;
mod selection;
pub(crate) mod tap;
pub(crate) mod test;
mod until_done;
pub(crate) mod validate;
pub(crate) mod verify;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::Arc;

use shardgate_api::config::Moment;
use shardgate_api::{Error, ErrorKind, Result, Timestamp};

use crate::cluster::ReadOnlyClient;
use crate::config::{Diagnostic, Loaded, PipelineFile, State};
use crate::history;
use crate::terminal::{print_stderr, usage_error};

const NO_PIPELINE: &str = "there is no pipeline in a .yaml, .yml or .json file there";

pub(crate) fn finish(outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.kind() == ErrorKind::Reject => usage_error(&[error]),
        Err(error) => {
            print_stderr("error", error);
            ExitCode::FAILURE
        }
    }
}

pub(crate) fn block_on(command: impl Future<Output = Result<()>>) -> ExitCode {
    finish(run_to_end(command))
}

fn run_to_end<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new().map_err(Error::fail)?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}

/// Resolves the flags `--from` and `--to`, to whole milliseconds as in timestamps.
fn time_range(
    from: Option<Moment>,
    to: Option<Moment>,
) -> Result<(Option<Timestamp>, Option<Timestamp>)> {
    let now = Timestamp::now();
    let resolve =
        |moment: Moment| Timestamp::from_millisecond(moment.resolve(now).as_millisecond()).ok();
    match (from.and_then(resolve), to.and_then(resolve)) {
        (Some(from), Some(to)) if to <= from => {
            Err(Error::reject("--to must be later than --from"))
        }
        (Some(from), _) if from > now => Err(Error::reject("--from is in the future")),
        range => Ok(range),
    }
}

/// The names of the pipelines that are not stopped in their files.
fn names_to_run(files: &[PipelineFile]) -> BTreeSet<String> {
    let running = files.iter().filter(|file| file.state != State::Stopped);
    running.map(|file| file.pipeline.name.clone()).collect()
}

/// The history sources for a command. `names` are the pipelines in the files that the command was
/// given.
fn history_sources(
    client: Option<Arc<ReadOnlyClient>>,
    names: BTreeSet<String>,
) -> history::Sources {
    history::Sources {
        journal: Arc::default(),
        cluster: client.map(|client| client as _),
        has_file: Arc::new(move |name| names.contains(name)),
    }
}

fn config_error(diagnostics: Vec<Diagnostic>) -> Error {
    Error::reject(
        diagnostics.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\nerror: "),
    )
}

fn require_pipelines(loaded: Result<Loaded, Vec<Diagnostic>>) -> Result<Loaded> {
    Some(loaded.map_err(config_error)?)
        .filter(|loaded| !loaded.pipelines.is_empty())
        .ok_or(Error::reject(NO_PIPELINE))
}
