//! `shardgate check`: tests the connections and permissions that pipelines need, without changing
//! anything.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use shardgate_api::{AnySink, Checklist, Error, Finding, Registry, Result, Split};
use shardgate_runtime::Pipeline;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::{history_sources, names_to_run, require_pipelines};
use crate::cluster::{self, ReadOnlyClient, explain};
use crate::config::document::Document;
use crate::config::{
    self, Diagnostic, Loaded, PipelineFile, WorkerFile, may_route, stored_secrets,
};
use crate::history::Sources;
use crate::offsets::{arguments_for, with_retries};
use crate::rest::tls;
use crate::terminal::{one_line, print};

const MAX_CONCURRENT_PIPELINES: usize = 4;

/// The time limit for checking one pipeline, in case a custom connector has no deadline of its own.
const DEADLINE: Duration = Duration::from_secs(300);

pub(crate) async fn run(
    loaded: Result<Loaded, Vec<Diagnostic>>,
    registry: &Registry,
    json: bool,
) -> Result<()> {
    let Loaded { worker, pipelines } = require_pipelines(loaded)?;
    let own = async {
        let mut list = Checklist::default();
        note_secrets(worker.tree(), &mut list);
        if worker.api.tls.is_some() {
            list.tried("read the API's certificate", tls::acceptor(&worker).map_err(Error::fail));
        }
        if let Some(keys) = worker.cluster_kafka() {
            let uses = cluster::kafka_uses(
                &worker,
                pipelines.iter().map(|file| (&*file.pipeline.name, file.pipeline.tasks)),
            );
            config::connect(keys)
                .map_err(Error::reject)?
                .check(&uses, worker.create_topics, &mut list)
                .await;
        }
        Ok::<_, Error>((None, list.findings))
    };
    let history = LazyHistory { worker: &worker, files: &pipelines, sources: OnceCell::new() };
    let each = stream::iter(&pipelines)
        .map(async |file| (Some(&file.pipeline.name), check(file, &history, registry).await));
    let (own, mut all) =
        tokio::join!(own, each.buffered(MAX_CONCURRENT_PIPELINES).collect::<Vec<_>>());
    all.push(own?);

    let verdict = |finding: &Finding| match finding {
        Finding { has_failed: true, .. } => "failed",
        Finding { remark: Some(_), .. } => "warning",
        _ => "ok",
    };
    let findings = || {
        all.iter().flat_map(|(name, findings)| findings.iter().map(move |finding| (name, finding)))
    };
    let failed = findings().filter(|(_, finding)| finding.has_failed).count();
    if json {
        let checks = findings().map(|(name, finding)| {
            json!({ "pipeline": name, "action": finding.action, "verdict": verdict(finding), "remark": finding.remark })
        });
        print(json!({ "passed": failed == 0, "checks": Value::from_iter(checks) }));
    }
    for (name, findings) in all.iter().filter(|(_, findings)| !json && !findings.is_empty()) {
        print(name.map_or(format!("the cluster {}", worker.cluster), |name| {
            format!("the pipeline {name}")
        }));
        for finding in findings {
            // Do not repeat the action if the error begins by naming it.
            let repeated = format!(": cannot {}:", finding.action);
            let remark = finding
                .remark
                .as_ref()
                .map(|remark| format!(": {remark}").replacen(&repeated, ":", 1))
                .unwrap_or_default();
            print(one_line(format_args!(
                "  {:<8} {}{remark}",
                verdict(finding).replace("failed", "FAILED"),
                finding.action
            )));
        }
    }
    match failed {
        0 => Ok(()),
        _ => Err(Error::fail(format!("{failed} of {} checks failed", findings().count()))),
    }
}

/// Reads the cluster's topics at most once, and only if a pipeline passes its other checks.
struct LazyHistory<'a> {
    worker: &'a WorkerFile,
    files: &'a [PipelineFile],
    sources: OnceCell<Result<Sources>>,
}

impl LazyHistory<'_> {
    async fn check(&self, observer: PipelineFile, file: &PipelineFile) -> Result<()> {
        let enter = async || {
            let client = ReadOnlyClient::connect(self.worker).await?.map(Arc::new);
            Ok(history_sources(client, names_to_run(self.files)))
        };
        let sources = self.sources.get_or_init(enter).await.as_ref().map_err(Error::clone)?;
        let arguments = arguments_for(&file.pipeline.name, Some(&file.path), self.worker);
        let pipeline = sources.attach(observer, self.worker, arguments);
        with_retries(|| pipeline.check_history()).await
    }
}

async fn check(
    file: &PipelineFile,
    history: &LazyHistory<'_>,
    registry: &Registry,
) -> Vec<Finding> {
    let (pipeline, mut list) = (&file.pipeline, Checklist::default());
    note_secrets(&file.tree, &mut list);
    let mut document = Document::stored(file.tree.clone(), &file.folder, false);
    document.is_observer = true;
    let work = async {
        let observer = PipelineFile::build(&document, history.worker, registry)
            .map_err(|diagnostics| Error::fail(explain(&diagnostics)))?;
        pipeline.source.check(&mut list).await;
        let has_failed = |list: &Checklist| list.findings.iter().any(|finding| finding.has_failed);
        let listing = if has_failed(&list) { Vec::new() } else { pipeline.source.splits().await? };
        let mut topics = BTreeSet::new();
        for split in &listing {
            topics.insert(observer.pipeline.topic_for(&split.id).await?);
        }
        list.topics = topics.into_iter().collect();
        check_transforms(file, &mut list).await;
        if let AnySink::Separate(sink) = &pipeline.sink {
            sink.check(&mut list).await;
        }
        pipeline.store.check(&mut list).await;
        if !has_failed(&list) {
            check_start(&observer.pipeline, &listing, &mut list).await?;
            list.tried(
                "compare the checkpoints with the history",
                history.check(observer, file).await,
            );
        }
        Ok(())
    };
    if let Err(error) =
        timeout(DEADLINE, work).await.unwrap_or(Err(Error::retry("it took over 5 minutes")))
    {
        list.tried("finish the check", Err::<(), _>(error));
    }
    list.findings
}

/// Loading the files has read their secrets. One that cannot be read is an error in its file.
fn note_secrets(tree: &Value, list: &mut Checklist) {
    for (store, id) in stored_secrets::named_in([tree]) {
        list.tried(format_args!("read the secret {}:{id}", store.name()), Ok(()));
    }
}

async fn check_transforms(file: &PipelineFile, list: &mut Checklist) {
    let mut topics: Vec<_> = list.topics.iter().cloned().map(Some).collect();
    for (index, step) in file.pipeline.transforms.iter().enumerate() {
        if topics.is_empty() || step.when.is_some() {
            topics = vec![None];
        }
        for topic in &topics {
            if let Some(fetch) = step.transform.check(topic.as_deref()) {
                let for_topic =
                    topic.as_ref().map(|topic| format!(" for {topic}")).unwrap_or_default();
                list.tried(format_args!("prepare {step}{for_topic}"), fetch.await);
            }
        }
        if may_route(&file.tree["transforms"][index]) {
            topics.clear();
        }
    }
}

/// Reading the checkpoints would write a claim, so this only checks whether the store exists.
async fn check_start(observer: &Pipeline, listing: &[Split], list: &mut Checklist) -> Result<()> {
    if observer.store.exists().await? || listing.is_empty() || observer.former.is_some() {
        return Ok(());
    }
    let starts = list
        .tried("resolve the start position", observer.source.starts(&[]).await)
        .unwrap_or_default();
    if starts.iter().any(|start| start.needs_stored) {
        list.warn(
            "`start` is `stored`, and there are no offsets yet",
            "run `shardgate offsets import` before the pipeline",
        );
    }
    Ok(())
}
