//! `shardgate offsets export`: prints a pipeline's offsets as a KCL lease table or as JSON.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::{Error, Registry, Result};
use shardgate_runtime::{Activity, Offset, Place};

use super::{Format, is_of_stream, kcl, standings};
use crate::cluster::Visitor;
use crate::commands::subject::{Subject, Which};
use crate::offsets::to_json;
use crate::terminal::{print, remark};

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    which: Which,
    /// The output format [default: kcl for a Kinesis source, else json].
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Exports only this stream.
    #[arg(long, value_name = "NAME")]
    stream: Option<String>,
    /// Writes a multi-stream table, with this `creationEpoch` [default for several streams: each
    /// stream's creation time].
    #[arg(long, value_name = "NUMBER")]
    epoch: Option<u64>,
}

pub(super) async fn run(options: &Options, registry: &Registry) -> Result<()> {
    let subject = Subject::find(&options.which, registry).await?;
    let pipeline = subject.observer()?;
    let format =
        options.format.unwrap_or(if kcl::suits(&pipeline) { Format::Kcl } else { Format::Json });
    if format == Format::Kcl && !kcl::suits(&pipeline) {
        return Err(Error::reject(kcl::ONLY_KINESIS));
    }
    if let Some(visitor) = Visitor::enter(&subject.worker).await?
        && visitor.finds_running(&pipeline.name).await
    {
        remark(
            "warning",
            format_args!(
                "these offsets are soon out of date. For a cutover, first run: shardgate stop {}",
                pipeline.name
            ),
        );
    }
    let mut all = standings(&pipeline).await?;
    all.retain(|standing| {
        standing.activity != Activity::New
            && options
                .stream
                .as_ref()
                .is_none_or(|name| is_of_stream(&pipeline, &standing.split, name))
    });
    if all.is_empty() {
        return Err(Error::fail(format!(
            "{} has no offsets{}",
            pipeline.name,
            options.stream.as_ref().map_or("", |_| " for that stream")
        )));
    }
    if all.iter().any(|standing| standing.has_state && standing.activity != Activity::Ended) {
        remark(
            "warning",
            "the transforms' state is not exported, nor any records that they hold back",
        );
    }
    // Leave out expired splits. They cannot be imported, and a KCL application needs no lease for
    // them.
    let streams: BTreeSet<_> = all
        .iter()
        .filter(|standing| standing.is_listed)
        .map(|standing| standing.split.stream.clone())
        .collect();
    all.retain(|standing| {
        streams.contains(&standing.split.stream)
            && (standing.is_listed || standing.activity != Activity::Ended)
    });
    let starts: BTreeMap<_, _> = all
        .iter()
        .filter_map(|standing| Some((&*standing.split.stream, standing.start.as_ref()?)))
        .collect();
    if format == Format::Json {
        let offsets = all.iter().map(|standing| {
            let place = match (standing.activity, &standing.position) {
                (Activity::Ended, _) => Place::End,
                (_, position) => position.clone().map_or(Place::Start, Place::At),
            };
            to_json(&pipeline, Offset { split: standing.split.clone(), place })
        });
        print(format_args!(
            "{:#}",
            json!({ "offsets": Value::from_iter(offsets), "starts": starts })
        ));
        return Ok(());
    }
    let (table, warnings) = kcl::write(&all, options.epoch, streams.len() > 1);
    warnings.iter().for_each(|warning| remark("warning", warning));
    print(format_args!("{table:#}"));
    Ok(())
}
