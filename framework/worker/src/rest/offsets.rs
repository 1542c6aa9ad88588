//! The routes that expose a pipeline's checkpoints as Kafka Connect's offsets.

use std::sync::Arc;

use axum::extract::Path;
use serde_json::{Value, json};
use shardgate_api::{Error, ErrorKind, Result};
use shardgate_runtime::{Edit, Pipeline};
use tracing::info;

use super::Api;
use super::reply::{ApiError, Body, Reply, reply};
use crate::cluster::catalog::Definition;
use crate::cluster::explain;
use crate::config::State;
use crate::config::secrets::Scrubber;
use crate::offsets;

pub(super) struct OpenedPipeline {
    pub pipeline: Pipeline,
    scrubber: Scrubber,
}

impl OpenedPipeline {
    pub(super) async fn new(api: &Api, definition: &Definition) -> Result<Self, ApiError> {
        let built = api.node.build(definition).await;
        let unable = |diagnostics: Vec<_>| {
            ApiError::new(
                500,
                format!("This worker cannot run the pipeline: {}", explain(&diagnostics)),
            )
        };
        built.map(|(pipeline, scrubber)| Self { pipeline, scrubber }).map_err(unable)
    }

    pub(super) async fn with_retries<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn() -> F,
    ) -> Result<T, ApiError> {
        offsets::with_retries(work).await.map_err(|error| self.api_error(&error))
    }

    pub(super) fn api_error(&self, error: &Error) -> ApiError {
        let code = if error.kind() == ErrorKind::Reject { 400 } else { 500 };
        ApiError::new(code, self.scrubber.scrub(&error.to_string()))
    }
}

pub(super) async fn show(api: Api, Path(name): Path<String>) -> Reply {
    let opened = OpenedPipeline::new(&api, &api.find(&name).await?).await?;
    let all = opened.with_retries(|| opened.pipeline.offsets()).await?.into_iter();
    let all = all.map(|offset| offsets::to_json(&opened.pipeline, offset));
    reply(200, json!({ "offsets": all.collect::<Value>() }))
}

pub(super) async fn alter(api: Api, Path(name): Path<String>, Body(body): Body) -> Reply {
    let items = body["offsets"].as_array().filter(|items| !items.is_empty());
    let items = items.ok_or_else(|| {
        ApiError::new(400, "Partitions / offsets need to be provided for an alter offsets request")
    })?;
    edit(&api, &name, "altered", |opened| {
        let read = |item| {
            offsets::from_json(&opened.pipeline, item).map_err(|error| opened.api_error(&error))
        };
        items.iter().map(read).collect::<Result<_, _>>().map(Edit::Move)
    })
    .await
}

pub(super) async fn reset(api: Api, Path(name): Path<String>) -> Reply {
    edit(&api, &name, "reset", |_| Ok(Edit::Reset)).await
}

async fn edit(
    api: &Api,
    name: &str,
    verb: &str,
    edit: impl FnOnce(&OpenedPipeline) -> Result<Edit, ApiError>,
) -> Reply {
    let definition = api.find_newest(name).await?;
    if !api.is_stopped(&definition, &api.cluster.status_store.live_workers()) {
        return Err(ApiError::new(
            400,
            format!(
                "Connectors must be in the STOPPED state before their offsets can be modified. Send PUT /connectors/{name}/stop first"
            ),
        ));
    }
    let opened = OpenedPipeline::new(api, &definition).await?;
    let (edit, cluster) = (edit(&opened)?, Arc::clone(&api.cluster));
    let still_wanted = api.cluster.still_wanted(move |catalog| {
        let name = definition.name();
        catalog.state(name) == State::Stopped
            || catalog
                .definition(name)
                .is_some_and(|now| cluster.status_store.live_workers().is_removed(&now))
    });
    opened.with_retries(|| opened.pipeline.halt(&edit, &still_wanted)).await?;
    info!(pipeline = name, "the offsets were {verb} through the API");
    reply(
        200,
        json!({ "message": format!("The offsets for this connector have been {verb} successfully") }),
    )
}
