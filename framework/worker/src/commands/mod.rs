//! The commands, one module each. An error of the kind `Reject` means bad usage or configuration.

pub(crate) mod check;
pub(crate) mod client;
pub(crate) mod dlq;
pub(crate) mod init;
pub(crate) mod list;
pub(crate) mod offsets;
pub(crate) mod rehearse;
pub(crate) mod resources;
pub(crate) mod run;
mod subject;
pub(crate) mod tap;
pub(crate) mod validate;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::Arc;

use shardgate_api::{Error, ErrorKind, Result};

use crate::cluster::Visitor;
use crate::files::{Loaded, Mistake, PipelineFile, State};
use crate::history;
use crate::terminal::{refuse, remark};

const NO_PIPELINE: &str = "there is no pipeline in a .yaml, .yml or .json file there";

pub(crate) fn finish(outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.kind() == ErrorKind::Reject => refuse(&[error]),
        Err(error) => {
            remark("error", error);
            ExitCode::FAILURE
        }
    }
}

pub(crate) fn block_on(command: impl Future<Output = Result<()>>) -> ExitCode {
    finish(tokio::runtime::Runtime::new().map_err(Error::fail).and_then(|runtime| {
        let outcome = runtime.block_on(command);
        runtime.shutdown_background();
        outcome
    }))
}

/// The names of the pipelines that are not stopped in their files.
fn names_to_run(files: &[PipelineFile]) -> BTreeSet<String> {
    let running = files.iter().filter(|file| file.state != State::Stopped);
    running.map(|file| file.pipeline.name.clone()).collect()
}

/// The history sources for a command. `names` are the pipelines in the files that the command was
/// given.
fn history_sources(visitor: Option<Arc<Visitor>>, names: BTreeSet<String>) -> history::Sources {
    history::Sources {
        journal: Arc::default(),
        cluster: visitor.map(|visitor| visitor as _),
        has_file: Arc::new(move |name| names.contains(name)),
    }
}

fn wrong(mistakes: Vec<Mistake>) -> Error {
    Error::reject(mistakes.iter().map(Mistake::to_string).collect::<Vec<_>>().join("\nerror: "))
}

fn some_pipelines(loaded: Result<Loaded, Vec<Mistake>>) -> Result<Loaded> {
    Some(loaded.map_err(wrong)?)
        .filter(|loaded| !loaded.pipelines.is_empty())
        .ok_or(Error::reject(NO_PIPELINE))
}
