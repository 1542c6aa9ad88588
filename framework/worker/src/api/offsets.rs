//! A pipeline's checkpoints as Kafka Connect's offsets.

use std::sync::Arc;

use axum::extract::Path;
use serde_json::{Value, json};
use shardgate_api::{Error, ErrorKind, Result, SplitId};
use shardgate_runtime::{Backoff, Edit, Offset, Pipeline, Place};
use tracing::info;

use super::Api;
use super::reply::{Body, Fault, Reply, reply};
use crate::cluster::catalog::Definition;
use crate::cluster::explain;
use crate::files::State;
use crate::secrets::Scrubber;

/// Two requests at once fence each other, so one must go again.
const TRIES: usize = 4;

struct Opened {
    pipeline: Pipeline,
    scrubber: Scrubber,
}

impl Opened {
    async fn new(api: &Api, definition: &Definition) -> Result<Self, Fault> {
        let built = api.node.build(definition).await;
        let unable = |mistakes: Vec<_>| {
            Fault::new(500, format!("This worker cannot run the pipeline: {}", explain(&mistakes)))
        };
        built.map(|(pipeline, scrubber)| Self { pipeline, scrubber }).map_err(unable)
    }

    /// What the two parts of a `partition` are called.
    fn fields(&self) -> [&'static str; 2] {
        let names = self.pipeline.source.label_names();
        [names.first().unwrap_or(&"stream"), names.get(1).unwrap_or(&"split")]
    }

    async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn() -> F,
    ) -> Result<T, Fault> {
        let (mut backoff, mut done) = (Backoff::default(), work().await);
        for _ in 1..TRIES {
            if done.as_ref().is_err_and(|error| error.kind() == ErrorKind::Retry) {
                tokio::time::sleep(backoff.next_delay()).await;
                done = work().await;
            }
        }
        let code = |error: &Error| if error.kind() == ErrorKind::Reject { 400 } else { 500 };
        done.map_err(|error| Fault::new(code(&error), self.scrubber.scrub(&error.to_string())))
    }

    fn read(&self, item: &Value) -> Result<Offset, Fault> {
        let [stream, name] = self.fields().map(|field| {
            // Kafka Connect's spelling for a sink's offsets.
            let partition = &item["partition"];
            match partition.get(field).or(partition.get(format!("kafka_{field}")))? {
                Value::Number(number) => Some(number.to_string()),
                other => other.as_str().map(str::to_owned),
            }
        });
        let (Some(stream), Some(name), Some(offset)) = (stream, name, item.get("offset")) else {
            let [stream, name] = self.fields();
            return Err(Fault::new(
                400,
                format!(
                    r#"Each item must be {{"partition": {{"{stream}": ..., "{name}": ...}}, "offset": ...}}, with a null offset to reset it"#
                ),
            ));
        };
        let place = match offset {
            Value::Null => Place::Start,
            end if *end == self.pipeline.source.end_offset() => Place::End,
            position => Place::At(position.clone()),
        };
        Ok(Offset { split: SplitId::new(stream, name), place })
    }
}

pub(super) async fn show(api: Api, Path(name): Path<String>) -> Reply {
    let opened = Opened::new(&api, &api.find(&name).await?).await?;
    let [stream, split] = opened.fields();
    let offsets = opened.persist(|| opened.pipeline.offsets()).await?.into_iter().map(|offset| {
        let position = match offset.place {
            Place::At(position) => position,
            Place::End => opened.pipeline.source.end_offset(),
            Place::Start => Value::Null,
        };
        json!({ "partition": { stream: offset.split.stream, split: offset.split.name }, "offset": position })
    });
    reply(200, json!({ "offsets": offsets.collect::<Value>() }))
}

pub(super) async fn alter(api: Api, Path(name): Path<String>, Body(body): Body) -> Reply {
    let items = body["offsets"].as_array().filter(|items| !items.is_empty());
    let items = items.ok_or_else(|| {
        Fault::new(400, "Partitions / offsets need to be provided for an alter offsets request")
    })?;
    edit(&api, &name, "altered", |opened| {
        items.iter().map(|item| opened.read(item)).collect::<Result<_, _>>().map(Edit::Move)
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
