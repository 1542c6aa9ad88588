//! Kafka Connect's REST API. What Kafka Connect calls a connector is a pipeline here.

mod connectors;
pub(crate) mod flat;
mod guard;
mod health;
mod loggers;
mod offsets;
mod plugins;
mod reply;
pub(crate) mod server;
mod status;
mod status_page;
pub(crate) mod tls;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post, put};
use axum::{Router, middleware};
use serde_json::json;

use self::reply::{ApiError, Reply, reply};
use crate::cluster::catalog::Definition;
use crate::cluster::{Cluster, Node, lock};

/// The version of Kafka Connect whose API is implemented. Clients use it to decide which commands
/// they allow.
const CONNECT_VERSION: &str = "4.0.0";
const VERSION: &str = env!("CARGO_PKG_VERSION");

const MAX_BODY_BYTES: usize = 256 << 10;

pub(crate) fn routes(node: &Arc<Node>) -> Router {
    let routes = [
        ("/health", get(health)),
        ("/connectors", get(connectors::list).post(connectors::create)),
        ("/connectors/{name}", get(connectors::info).delete(connectors::delete)),
        (
            "/connectors/{name}/config",
            get(connectors::config).put(connectors::put).patch(connectors::patch),
        ),
        ("/connectors/{name}/status", get(status::whole)),
        ("/connectors/{name}/restart", post(status::restart)),
        ("/connectors/{name}/pause", put(status::pause)),
        ("/connectors/{name}/resume", put(status::resume)),
        ("/connectors/{name}/stop", put(status::stop)),
        ("/connectors/{name}/tasks", get(connectors::tasks)),
        ("/connectors/{name}/tasks/{task}/status", get(status::task)),
        ("/connectors/{name}/tasks/{task}/restart", post(status::restart_task)),
        ("/connectors/{name}/topics", get(status::topics)),
        ("/connectors/{name}/topics/reset", put(status::reset_topics)),
        (
            "/connectors/{name}/offsets",
            get(offsets::show).patch(offsets::alter).delete(offsets::reset),
        ),
        ("/connector-plugins", get(plugins::list)),
        ("/connector-plugins/{class}/config", get(plugins::config)),
        ("/connector-plugins/{class}/config/validate", put(plugins::validate)),
        ("/admin/loggers", get(loggers::list)),
        ("/admin/loggers/{logger}", get(loggers::show).put(loggers::set)),
    ];
    // Some clients end every path with a slash.
    let router =
        routes.into_iter().fold(Router::new().route("/", get(root)), |router, (path, methods)| {
            router.route(&format!("{path}/"), methods.clone()).route(path, methods)
        });
    router
        .merge(status_page::routes())
        .fallback(async || StatusCode::NOT_FOUND)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(Arc::clone(node), guard::guard))
        .with_state(Arc::clone(node))
}

/// The state that handlers use. Extracting it fails with 503 until the worker has joined the
/// cluster.
struct Api {
    node: Arc<Node>,
    cluster: Arc<Cluster>,
}

impl FromRequestParts<Arc<Node>> for Api {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, node: &Arc<Node>) -> Result<Self, ApiError> {
        let cluster = node.cluster.get().ok_or_else(|| ApiError::new(503, starting(node)))?;
        Ok(Self { node: Arc::clone(node), cluster: Arc::clone(cluster) })
    }
}

impl Api {
    /// Catches up with the catalog, so that the request sees the changes made through other
    /// workers.
    async fn catch_up(&self) -> Result<(), ApiError> {
        self.cluster.catalog.sync().await.map_err(|error| self.failed(&error))
    }

    /// Returns the definition from this worker's copy of the catalog. Only a miss is checked
    /// against Kafka, so that reads work while Kafka is unavailable.
    async fn find(&self, name: &str) -> Result<Definition, ApiError> {
        match self.cluster.catalog.definition(name) {
            Some(definition) => Ok(definition),
            None => self.find_newest(name).await,
        }
    }

    async fn find_newest(&self, name: &str) -> Result<Definition, ApiError> {
        self.catch_up().await?;
        self.cluster.catalog.definition(name).ok_or_else(|| {
            ApiError::new(404, format!("Connector {} not found", reply::quoted(name)))
        })
    }

    fn failed(&self, error: &shardgate_api::Error) -> ApiError {
        ApiError::new(500, self.node.scrubber.scrub(&error.to_string()))
    }
}

fn starting(node: &Node) -> String {
    let cause = lock(&node.join_error).as_ref().map(|cause| format!(": {cause}"));
    format!("The worker is still joining the cluster{}", cause.unwrap_or_default())
}

async fn root(State(node): State<Arc<Node>>) -> Reply {
    let kafka_id = node.cluster.get().and_then(|cluster| cluster.kafka_id.get());
    let commit = format!("shardgate-{VERSION}");
    reply(
        200,
        json!({ "version": CONNECT_VERSION, "commit": commit, "kafka_cluster_id": kafka_id.map_or("", |id| id), "shardgate_version": VERSION }),
    )
}

/// The worker's own health, regardless of its pipelines. The route needs no token, so the response
/// gives no error details.
async fn health(State(node): State<Arc<Node>>) -> Reply {
    let (code, status, message) = match node
        .cluster
        .get()
        .map(|cluster| cluster.status_store.live_workers().has_self)
    {
        Some(true) if !node.stop.is_cancelled() => {
            (200, "healthy", "The worker is ready to handle requests.")
        }
        Some(_) if node.stop.is_cancelled() => (500, "unhealthy", "The worker is stopping."),
        Some(_)
            if node.cluster.get().is_some_and(|cluster| cluster.status_store.has_published()) =>
        {
            (500, "unhealthy", "The worker cannot write to the cluster's Kafka.")
        }
        _ => (503, "starting", "The worker is still joining the cluster."),
    };
    reply(code, json!({ "status": status, "message": message }))
}
