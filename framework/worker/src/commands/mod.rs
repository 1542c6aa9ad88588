//! One module for each command. An error of the kind `Reject` is bad usage or configuration.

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

use std::process::ExitCode;

use shardgate_api::{Error, ErrorKind, Result};

use crate::files::{Loaded, Mistake};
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

fn wrong(mistakes: Vec<Mistake>) -> Error {
    Error::reject(mistakes.iter().map(Mistake::to_string).collect::<Vec<_>>().join("\nerror: "))
}

fn some_pipelines(loaded: Result<Loaded, Vec<Mistake>>) -> Result<Loaded> {
    Some(loaded.map_err(wrong)?)
        .filter(|loaded| !loaded.pipelines.is_empty())
        .ok_or(Error::reject(NO_PIPELINE))
}
