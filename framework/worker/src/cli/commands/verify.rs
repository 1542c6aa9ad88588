//! `shardgate verify`: checks that a Kafka sink's topics hold exactly what the source held.

use std::process::ExitCode;

use clap::Args;
use serde_json::json;
use shardgate_api::config::Moment;
use shardgate_api::{Error, ErrorKind, Registry, Result};
use shardgate_runtime::TimeRange;

use super::selection::{PipelineArgs, SelectedPipeline};
use super::time_range;
use crate::config::{self, may_route};
use crate::terminal::{print, print_stderr, usage_error};
use crate::verify::{Report, Verdict, Verification};

/// The exit code if the copy cannot be judged. That includes a server that cannot be reached.
const UNKNOWN: u8 = 3;

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    pipeline_args: PipelineArgs,
    /// Checks only records with this timestamp or a later one, such as `2026-01-31T08:00:00Z` or
    /// `2h ago` [default: the pipeline's start].
    #[arg(long, value_name = "TIME")]
    from: Option<Moment>,
    /// Checks only records with an earlier timestamp [default: up to the committed offsets].
    #[arg(long, value_name = "TIME")]
    to: Option<Moment>,
    /// Prints at most this many differences of each kind. All are counted.
    #[arg(long, value_name = "COUNT", default_value_t = 20, value_parser = clap::value_parser!(u32).range(..=100_000))]
    limit: u32,
}

pub(crate) fn run(options: &Options, registry: &Registry) -> ExitCode {
    let report = match super::run_to_end(verify(options, registry)) {
        Ok(report) => report,
        Err(error) if error.kind() == ErrorKind::Reject => return usage_error(&[error]),
        Err(error) => {
            print_stderr("error", error);
            return UNKNOWN.into();
        }
    };
    if options.pipeline_args.json {
        print(json!(report));
    } else {
        print(&report);
    }
    match report.verdict {
        Verdict::Exact => ExitCode::SUCCESS,
        Verdict::Different => ExitCode::FAILURE,
        Verdict::Unknown => UNKNOWN.into(),
    }
}

async fn verify(options: &Options, registry: &Registry) -> Result<Report> {
    let (from, to) = time_range(options.from, options.to)?;
    let mut selected = SelectedPipeline::find(&options.pipeline_args, registry).await?;
    selected.find_earlier_names().await?;
    let file = selected.strict_observer()?;
    let kafka = file.sink_kafka.as_ref().ok_or_else(|| {
        Error::reject(format!(
            "{} has no `kafka` sink, and only that can be verified",
            file.pipeline.name
        ))
    })?;
    if from.is_some() && !selected.source_has("start") {
        return Err(Error::reject("this source cannot be read from a time; leave out --from"));
    }
    let at_range =
        from.map(|from| selected.starting_at(&from.to_string(), "--from")).transpose()?;
    let verification = Verification {
        pipeline: &file.pipeline,
        at_range: at_range.as_ref(),
        range: TimeRange { from, to },
        kafka: config::connect(kafka).map_err(Error::reject)?,
        dead_letter_topic: file.dead_letter_topic.as_deref(),
        is_routed: file.tree["transforms"].as_array().is_some_and(|all| all.iter().any(may_route)),
        max_examples: options.limit as usize,
        worker: &selected.worker,
    };
    Ok(verification.run().await)
}
