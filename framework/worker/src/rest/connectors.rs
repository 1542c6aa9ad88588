//! The routes that create, read, change and delete pipeline definitions.

use axum::extract::{Path, RawQuery};
use axum::http::{HeaderValue, header};
use serde_json::{Map, Value, json};
use shardgate_api::config;
use tracing::{info, warn};

use super::flat::{self, Config, Unflattened};
use super::reply::{ApiError, Body, Reply, parameter, quoted, reply};
use super::status::Overview;
use super::{Api, plugins};
use crate::cluster::catalog::{Definition, ManagedBy};
use crate::config::secrets::{MASK, is_literal};
use crate::config::{State, check_name};

const MAX_PIPELINES: usize = 1000;

/// Reads a JSON object of scalars. A null value means that the key is to be removed.
pub(super) fn read_config(body: &Value) -> Result<Vec<(String, Option<String>)>, ApiError> {
    let keys =
        body.as_object().ok_or_else(|| ApiError::new(400, "A config must be a JSON object"))?;
    let entry = |(key, value): (&String, &Value)| match value {
        Value::Null => Ok((key.clone(), None)),
        Value::String(text) => Ok((key.clone(), Some(text.clone()))),
        Value::Bool(_) | Value::Number(_) => Ok((key.clone(), Some(value.to_string()))),
        _ => Err(ApiError::new(
            400,
            format!(
                "The value of `{}` must be a string: a config is flat, with dots in its keys",
                quoted(key)
            ),
        )),
    };
    keys.iter().map(entry).collect()
}

pub(super) fn applied(mut config: Config, changes: Vec<(String, Option<String>)>) -> Config {
    for (key, value) in changes {
        match value {
            Some(value) => config.insert(key, value),
            None => config.remove(&key),
        };
    }
    config
}

impl Api {
    fn unmasked(&self, definition: &Definition) -> Config {
        definition
            .config
            .clone()
            .unwrap_or_else(|| flat::flatten(&definition.pipeline, &self.node.registry))
    }

    /// The config as a response shows it. Secrets from a file never went through the API, so they stay hidden.
    pub(super) fn shown(&self, config: Config, managed_by: ManagedBy) -> Config {
        if self.node.worker.api.show_secrets && managed_by == ManagedBy::Api {
            config
        } else {
            self.masked(config)
        }
    }

    fn masked(&self, mut config: Config) -> Config {
        for (key, value) in &mut config {
            if is_literal(key, value)
                || is_literal("password", value) && plugins::is_secret(key, &self.node.registry)
            {
                *value = MASK.into();
            }
        }
        config
    }

    /// Replaces each mask that the client sent back with the stored value. Returns an error for
    /// each mask that has no stored value.
    pub(super) fn unmask(
        &self,
        config: &mut Config,
        stored: Option<&Definition>,
    ) -> Vec<(String, String)> {
        let stored = stored
            .filter(|stored| stored.managed_by == ManagedBy::Api)
            .map(|stored| self.unmasked(stored))
            .unwrap_or_default();
        let mut diagnostics = Vec::new();
        for (key, value) in config.iter_mut().filter(|(_, value)| *value == MASK) {
            match stored.get(key) {
                Some(secret) => value.clone_from(secret),
                None => diagnostics.push((
                    key.clone(),
                    "this is the mask for a secret, but no value is stored for this key".into(),
                )),
            }
        }
        diagnostics
    }

    /// Builds the definition for `config`, or returns its errors as pairs of key and message.
    pub(super) async fn check(&self, config: Config) -> Result<Definition, Vec<(String, String)>> {
        let made = Unflattened::new(&config, &self.node.registry);
        let definition = Definition {
            managed_by: ManagedBy::Api,
            revision: config::parse(&made.tree["revision"]).unwrap_or(0),
            state: State::Running,
            is_removed: false,
            folder: None,
            config: Some(config),
            pipeline: made.tree.clone(),
        };
        let errors = made.errors(&self.node.build(&definition).await.err().unwrap_or_default());
        if errors.is_empty() { Ok(definition) } else { Err(errors) }
    }

    fn describe(&self, definition: &Definition, overview: &Overview) -> Value {
        let tasks = overview
            .tasks
            .keys()
            .map(|task| json!({ "connector": definition.name(), "task": task }));
        let config = self.shown(self.unmasked(definition), definition.managed_by);
        json!({ "name": definition.name(), "config": config, "tasks": tasks.collect::<Value>(), "type": flat::kind(&definition.pipeline) })
    }

    /// Stores `config` under `name`, replacing `stored`. A new pipeline starts in `state`.
    async fn store(
        &self,
        name: &str,
        mut config: Config,
        stored: Option<Definition>,
        state: State,
    ) -> Reply {
        if check_name(name).is_err() {
            return Err(ApiError::new(
                400,
                "A connector's name has 1 to 100 letters, digits, `_`, `.` or `-`",
            ));
        }
        if config.entry("name".into()).or_insert_with(|| name.into()).trim() != name {
            return Err(ApiError::new(
                400,
                format!("The `name` in the config does not match the connector's, {name}"),
            ));
        }
        config.insert("name".into(), name.into());
        if let Some(stored) = &stored {
            self.require_no_file(stored, "changed")?;
        }
        if self.node.worker.kafka.is_none() {
            let reason = "This worker has no Kafka, so a definition would be lost when it stops. Write a pipeline file, or give the worker file a `kafka`";
            return Err(ApiError::new(409, reason));
        } else if stored.is_none() && self.cluster.catalog.names().len() >= MAX_PIPELINES {
            return Err(ApiError::new(
                400,
                format!("The cluster has {MAX_PIPELINES} connectors, which is the limit"),
            ));
        }
        let masks = self.unmask(&mut config, stored.as_ref());
        let checked = if masks.is_empty() { self.check(config).await } else { Err(masks) };
        let definition = checked.map_err(|diagnostics| {
            let lines: Vec<_> = diagnostics.iter().take(100).map(|(key, message)| format!("{}: {message}", quoted(key))).collect();
            let lines = lines.join("\n").trim_start_matches(": ").to_owned();
            ApiError::new(400, format!("Connector configuration is invalid and contains the following {} error(s):\n{lines}", diagnostics.len()))
        })?;
        if let Some(stored) = stored.as_ref().filter(|stored| stored.revision > definition.revision)
        {
            return Err(ApiError::new(
                409,
                format!(
                    "Revision {} is stored, and a lower `revision` never replaces it",
                    stored.revision
                ),
            ));
        }
        // Validation takes long enough for another request to change the pipeline in the meantime.
        self.catch_up().await?;
        if self.cluster.catalog.definition(name) != stored {
            return Err(ApiError::new(
                409,
                format!("Connector {name} was changed by another request; send this one again"),
            ));
        }

        let config = self.masked(self.unmasked(&definition));
        for (key, _) in config.iter().filter(|(_, value)| *value == MASK) {
            warn!(pipeline = name, key = ?key, "a secret that is written out is stored with the definition; use `${{VAR}}` or `${{file:PATH}}`");
        }
        for (key, note) in Unflattened::new(&config, &self.node.registry).notes {
            info!(pipeline = name, key = ?key, "{note}");
        }
        let state = stored.is_none().then_some(state);
        self.cluster
            .catalog
            .put(&[(&definition, state)])
            .await
            .map_err(|error| self.failed(&error))?;
        info!(pipeline = name, "stored a definition from the API");
        let info = self.describe(
            &definition,
            &self.overview(&definition, &self.cluster.status_store.live_workers()),
        );
        let mut response = reply(if stored.is_some() { 200 } else { 201 }, info)?;
        if let (None, Ok(place)) = (stored, HeaderValue::try_from(format!("/connectors/{name}"))) {
            response.headers_mut().insert(header::LOCATION, place);
        }
        Ok(response)
    }

    /// The API may take over or delete a pipeline from a file only after that file is gone.
    fn require_no_file(&self, stored: &Definition, verb: &str) -> Result<(), ApiError> {
        let name = stored.name();
        if self.node.files.borrow().pipelines.contains_key(name)
            || self.cluster.status_store.live_workers().file_versions(name).next().is_some()
        {
            return Err(ApiError::new(
                409,
                format!(
                    "Connector {name} is managed by a file, and cannot be {verb} through the API. Edit or remove the file"
                ),
            ));
        }
        Ok(())
    }
}

pub(super) async fn list(api: Api, query: RawQuery) -> Reply {
    let (expand, catalog) = (parameter(&query, "expand"), &api.cluster.catalog);
    let definitions = catalog.definitions();
    if expand.is_empty() {
        return reply(200, definitions.map(|definition| definition.name().to_owned()).collect());
    }
    let live_workers = api.cluster.status_store.live_workers();
    let expanded = definitions.map(|definition| {
        let (overview, mut parts) = (api.overview(&definition, &live_workers), Map::new());
        parts.extend(
            expand.contains(&"status".into()).then(|| ("status".into(), overview.to_json())),
        );
        parts.extend(
            expand
                .contains(&"info".into())
                .then(|| ("info".into(), api.describe(&definition, &overview))),
        );
        (definition.name().to_owned(), parts)
    });
    reply(200, expanded.collect())
}

pub(super) async fn create(api: Api, Body(body): Body) -> Reply {
    let name =
        body.get("name").or(body.pointer("/config/name")).and_then(Value::as_str).map(str::trim);
    let (Some(name), Some(config)) = (name, body.get("config")) else {
        return Err(ApiError::new(400, r#"Expected {"name": ..., "config": {...}}"#));
    };
    if let Some(key) = body.as_object().and_then(|keys| {
        keys.keys()
            .find(|key| !["name", "config", "initial_state", "tasks", "type"].contains(&&***key))
    }) {
        return Err(ApiError::new(
            400,
            format!(
                "Unknown field `{}`; expected `name`, `config` and `initial_state`",
                quoted(key)
            ),
        ));
    }
    let state: Option<State> = config::parse(&body["initial_state"])
        .map_err(|_| ApiError::new(400, "`initial_state` must be RUNNING, PAUSED or STOPPED"))?;
    let config = applied(Config::new(), read_config(config)?);
    api.catch_up().await?;
    if api.cluster.catalog.names().iter().any(|known| known == name) {
        return Err(ApiError::new(409, format!("Connector {name} already exists")));
    }
    api.store(name, config, None, state.unwrap_or_default()).await
}

pub(super) async fn put(api: Api, Path(name): Path<String>, Body(body): Body) -> Reply {
    let config = applied(Config::new(), read_config(&body)?);
    api.catch_up().await?;
    api.store(&name, config, api.cluster.catalog.definition(&name), State::Running).await
}

pub(super) async fn patch(api: Api, Path(name): Path<String>, Body(body): Body) -> Reply {
    let (changes, stored) = (read_config(&body)?, api.find_newest(&name).await?);
    // Secrets from a file never went through the API, so a patch must not be able to send them to
    // another address.
    let config = if stored.managed_by == ManagedBy::Api {
        api.unmasked(&stored)
    } else {
        api.masked(api.unmasked(&stored))
    };
    api.store(&name, applied(config, changes), Some(stored), State::Running).await
}

pub(super) async fn info(api: Api, Path(name): Path<String>) -> Reply {
    let definition = api.find(&name).await?;
    reply(
        200,
        api.describe(
            &definition,
            &api.overview(&definition, &api.cluster.status_store.live_workers()),
        ),
    )
}

pub(super) async fn config(api: Api, Path(name): Path<String>) -> Reply {
    let definition = api.find(&name).await?;
    reply(200, json!(api.shown(api.unmasked(&definition), definition.managed_by)))
}

pub(super) async fn tasks(api: Api, Path(name): Path<String>) -> Reply {
    let definition = api.find(&name).await?;
    let info = api.describe(
        &definition,
        &api.overview(&definition, &api.cluster.status_store.live_workers()),
    );
    let ids = info["tasks"].as_array().into_iter().flatten();
    reply(200, ids.map(|id| json!({ "id": id, "config": info["config"] })).collect())
}

pub(super) async fn delete(api: Api, Path(name): Path<String>) -> Reply {
    let stored = api.find_newest(&name).await?;
    api.require_no_file(&stored, "deleted")?;
    api.node.delete(&api.cluster, stored).await.map_err(|error| api.failed(&error))?;
    info!(pipeline = name, "deleted through the API");
    reply(204, Value::Null)
}
