//! The status page. The routes below `/ui/` exist only for the page, and may change with it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::{MethodRouter, get};
use serde_json::{Value, json};
use shardgate_api::Timestamp;
use shardgate_runtime::SplitStatus;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Api;
use super::offsets::OpenedPipeline;
use super::reply::{ApiError, Reply, reply};
use crate::cluster::catalog::Definition;
use crate::cluster::{Node, lock};

/// The Content Security Policy: load nothing from other origins, never run text as a script, and
/// let no other page frame the buttons.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Listing the splits reads all checkpoints. So the result is cached for this long, or for ten
/// times as long as the listing took.
const FRESH_FOR: Duration = Duration::from_secs(3);

/// A cache entry is dropped after this time, which closes its pipeline's clients.
const KEPT_FOR: Duration = Duration::from_secs(60);

struct CachedSplits {
    opened: OpenedPipeline,
    fresh_until: Instant,
    splits: Result<Value, String>,
}

type Slot = Arc<Mutex<Option<CachedSplits>>>;

/// Keyed by the digest of the definition.
type SplitCache = Arc<std::sync::Mutex<BTreeMap<String, Slot>>>;

pub(super) fn routes() -> Router<Arc<Node>> {
    let file = |kind: &'static str, text: &'static str| -> MethodRouter<Arc<Node>> {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        get(async move || (headers.clone(), text))
    };
    let (script, cache) =
        (|text| file("text/javascript; charset=utf-8", text), SplitCache::default());
    Router::new()
        .route("/ui", file("text/html; charset=utf-8", include_str!("../../ui/index.html")))
        .route("/ui/", get(async || Redirect::to("../ui")))
        .route("/ui/style.css", file("text/css; charset=utf-8", include_str!("../../ui/style.css")))
        .route("/ui/page.js", script(include_str!("../../ui/page.js")))
        .route("/ui/elements.js", script(include_str!("../../ui/elements.js")))
        .route("/ui/lineage.js", script(include_str!("../../ui/lineage.js")))
        .route("/ui/charts.js", script(include_str!("../../ui/charts.js")))
        .route("/ui/pipelines", get(pipelines))
        .route("/ui/pipelines/{name}/history", get(history))
        .route("/ui/pipelines/{name}/splits", get(move |api, name| splits(api, name, cache)))
}

async fn pipelines(api: Api) -> Reply {
    let (status_store, live_workers) =
        (&api.cluster.status_store, api.cluster.status_store.live_workers());
    let describe = |definition: Definition| {
        let mut status = api.overview(&definition, &live_workers).to_json();
        for (worker, report) in status_store.reports(definition.name(), &live_workers) {
            for (number, own) in report.tasks {
                let task = status["tasks"].get_mut(number as usize);
                let Some(task) = task.filter(|task| task["worker_id"] == *worker) else { continue };
                let rate = report.rates.get(&number).copied().unwrap_or_default();
                task["activity"] = json!(own.state);
                task["records_per_second"] = rate.per_second().into();
                task["lag_seconds"] = rate.lag_seconds.into();
                task["failed_split"] = json!(own.failed_split);
            }
        }
        (status["source"], status["sink"]) =
            ["source", "sink"].map(|key| definition.pipeline[key]["type"].clone()).into();
        status
    };
    let all = Value::from_iter(api.cluster.catalog.definitions().map(describe));
    reply(
        200,
        json!({ "cluster": api.node.worker.cluster, "workers": live_workers.worker_ids(), "is_cut_off": !live_workers.has_self, "file_errors": live_workers.file_errors(), "pipelines": all }),
    )
}

async fn history(api: Api, Path(name): Path<String>) -> Reply {
    reply(
        200,
        json!({ "now": Timestamp::now().as_second(), "points": api.node.rate_history.of(&name) }),
    )
}

async fn splits(api: Api, Path(name): Path<String>, cache: SplitCache) -> Reply {
    let definition = api.find(&name).await?;
    let new = || {
        let (cache, digest) = (Arc::clone(&cache), definition.digest());
        tokio::spawn(async move {
            tokio::time::sleep(KEPT_FOR).await;
            lock(&cache).remove(&digest);
        });
        Slot::default()
    };
    let slot = Arc::clone(lock(&cache).entry(definition.digest()).or_insert_with(new));
    let mut slot = slot.lock().await;
    let cached = match &mut *slot {
        Some(cached) => cached,
        none => {
            let opened = OpenedPipeline::new(&api, &definition).await?;
            none.insert(CachedSplits {
                opened,
                fresh_until: Instant::now(),
                splits: Ok(Value::Null),
            })
        }
    };
    let began = Instant::now();
    if began >= cached.fresh_until {
        cached.splits = list_splits(&cached.opened).await.map_err(|api_error| api_error.message);
        cached.fresh_until = Instant::now() + (began.elapsed() * 10).clamp(FRESH_FOR, KEPT_FOR);
    }
    reply(200, cached.splits.clone().map_err(|message| ApiError::new(500, message))?)
}

async fn list_splits(opened: &OpenedPipeline) -> Result<Value, ApiError> {
    let pipeline = &opened.pipeline;
    let listing = pipeline.source.splits().await.map_err(|error| opened.api_error(&error))?;
    let mut all = opened.with_retries(|| pipeline.standings(&listing)).await?;
    all.retain(|status| status.is_listed);
    let split = |status: &SplitStatus| {
        let SplitStatus { split, parents, activity, task, position, .. } = status;
        // An edited position has the Unix epoch as its time.
        let read_through = status.read_through.filter(|time| *time != Timestamp::UNIX_EPOCH);
        let unread =
            read_through.map(|time| Timestamp::now().duration_since(time).as_secs().max(0));
        let range = status
            .range
            .as_ref()
            .map(|range| [range.start(), range.end()].map(|hash| *hash as f64 / u128::MAX as f64));
        json!({ "name": split.name, "parents": parents, "state": activity, "task": task, "position": position, "range": range, "unread_seconds": unread })
    };
    let streams = all.chunk_by(|a, b| a.split.stream == b.split.stream).map(|splits| {
        let name = pipeline.source.label_values(&splits[0].split).into_iter().next();
        json!({ "id": splits[0].split.stream, "name": name, "splits": Value::from_iter(splits.iter().map(split)) })
    });
    Ok(Value::from_iter(streams))
}
