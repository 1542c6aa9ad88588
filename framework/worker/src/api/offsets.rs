//! The routes that expose a pipeline's checkpoints as Kafka Connect's offsets.

use std::sync::Arc;

use axum::extract::Path;
use serde_json::{Value, json};
use shardgate_api::{Error, ErrorKind, Result};
use shardgate_runtime::{Edit, Pipeline};
use tracing::info;

use super::Api;
use super::reply::{Body, Fault, Reply, reply};
use crate::cluster::catalog::Definition;
use crate::cluster::explain;
use crate::files::State;
use crate::offsets;
use crate::secrets::Scrubber;

pub(super) struct Opened {
    pub pipeline: Pipeline,
    scrubber: Scrubber,
}

impl Opened {
    pub(super) async fn new(api: &Api, definition: &Definition) -> Result<Self, Fault> {
        let built = api.node.build(definition).await;
        let unable = |mistakes: Vec<_>| {
            Fault::new(500, format!("This worker cannot run the pipeline: {}", explain(&mistakes)))
        };
        built.map(|(pipeline, scrubber)| Self { pipeline, scrubber }).map_err(unable)
    }

    pub(super) async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn() -> F,
    ) -> Result<T, Fault> {
        offsets::persist(work).await.map_err(|error| self.fault(&error))
    }

    pub(super) fn fault(&self, error: &Error) -> Fault {
        let code = if error.kind() == ErrorKind::Reject { 400 } else { 500 };
        Fault::new(code, self.scrubber.scrub(&error.to_string()))
    }
}

pub(super) async fn show(api: Api, Path(name): Path<String>) -> Reply {
    let opened = Opened::new(&api, &api.find(&name).await?).await?;
    let all = opened.persist(|| opened.pipeline.offsets()).await?.into_iter();
    let all = all.map(|offset| offsets::to_json(&opened.pipeline, offset));
    reply(200, json!({ "offsets": all.collect::<Value>() }))
}

pub(super) async fn alter(api: Api, Path(name): Path<String>, Body(body): Body) -> Reply {
    let items = body["offsets"].as_array().filter(|items| !items.is_empty());
    let items = items.ok_or_else(|| {
        Fault::new(400, "Partitions / offsets need to be provided for an alter offsets request")
    })?;
    edit(&api, &name, "altered", |opened| {
        let read =
            |item| offsets::from_json(&opened.pipeline, item).map_err(|error| opened.fault(&error));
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
    edit: impl FnOnce(&Opened) -> Result<Edit, Fault>,
) -> Reply {
    let definition = api.find_newest(name).await?;
    if !api.is_stopped(&definition, &api.cluster.board.roll()) {
        return Err(Fault::new(
            400,
            format!(
                "Connectors must be in the STOPPED state before their offsets can be modified. Send PUT /connectors/{name}/stop first"
            ),
        ));
    }
    let opened = Opened::new(api, &definition).await?;
    let (edit, cluster) = (edit(&opened)?, Arc::clone(&api.cluster));
    let authority = api.cluster.authority(move |catalog| {
        let name = definition.name();
        catalog.state(name) == State::Stopped
            || catalog.definition(name).is_some_and(|now| cluster.board.roll().is_removed(&now))
    });
    opened.persist(|| opened.pipeline.halt(&edit, &authority)).await?;
    info!(pipeline = name, "its offsets were {verb} through the API");
    reply(
        200,
        json!({ "message": format!("The offsets for this connector have been {verb} successfully") }),
    )
}
