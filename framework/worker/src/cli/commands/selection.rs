//! Finds and builds the pipeline that a `tap`, `verify`, `offsets` or `dlq` command operates on.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use serde_json::Value;
use shardgate_api::{Error, Registry, Result, Role};
use shardgate_runtime::Pipeline;

use super::{config_error, history_sources, names_to_run, require_pipelines};
use crate::cluster::catalog::ManagedBy;
use crate::cluster::{ReadOnlyClient, explain};
use crate::config::api_policy;
use crate::config::document::Document;
use crate::config::{self, Diagnostic, PipelineFile, WorkerFile, check_name};
use crate::offsets::arguments_for;

#[derive(Args)]
pub(crate) struct PipelineArgs {
    /// The pipeline's file or folder. With --config, the name of a pipeline in the cluster also
    /// works.
    #[arg(value_name = "PIPELINE_FILE")]
    path: PathBuf,
    /// The pipeline's name, if the file or folder has several.
    #[arg(long, value_name = "NAME")]
    pipeline: Option<String>,
    /// The worker file [default: worker.yaml beside the pipeline].
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Prints the result as JSON.
    #[arg(long)]
    pub json: bool,
}

pub(super) struct SelectedPipeline<'a> {
    pub worker: WorkerFile,
    /// The definition, with `${...}` not expanded.
    pub tree: Value,
    folder: PathBuf,
    is_from_api: bool,
    /// `None` if the pipeline was found in the cluster.
    file: Option<PathBuf>,
    /// The names of the pipelines that were loaded with this one and are not stopped.
    sibling_names: BTreeSet<String>,
    /// The pipeline's names before the one in `renamed_from`. Empty until a command looks them up.
    earlier_names: Vec<String>,
    registry: &'a Registry,
}

impl<'a> SelectedPipeline<'a> {
    pub(super) async fn find(pipeline_args: &PipelineArgs, registry: &'a Registry) -> Result<Self> {
        let PipelineArgs { path, pipeline, config, .. } = pipeline_args;
        let name = path.to_string_lossy();
        let has_extension = [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end));
        if config.is_some() && !path.exists() && check_name(&name).is_ok() && !has_extension {
            let worker =
                config::load(&[], config.as_deref(), registry).map_err(config_error)?.worker;
            if worker.kafka.is_none() {
                return Err(Error::reject(format!(
                    "{name} is not a file, and the worker file has no `kafka` in which to look for it"
                )));
            }
            let stored = ReadOnlyClient::connect(&worker)
                .await?
                .and_then(|client| client.catalog.definition(&name));
            let stored = stored.ok_or(Error::reject(format!(
                "{name} is neither a file nor a pipeline of the cluster"
            )))?;
            let folder = stored.folder.unwrap_or_else(|| worker.folder().to_owned());
            let is_from_api = stored.managed_by == ManagedBy::Api;
            let (tree, sibling_names) = (stored.pipeline, BTreeSet::new());
            return Ok(Self {
                worker,
                tree,
                folder,
                is_from_api,
                file: None,
                sibling_names,
                earlier_names: Vec::new(),
                registry,
            });
        }
        let loaded = require_pipelines(config::load(
            std::slice::from_ref(path),
            config.as_deref(),
            registry,
        ))?;
        let names: Vec<_> =
            loaded.pipelines.iter().map(|file| file.pipeline.name.clone()).collect();
        let is_meant = |file: &PipelineFile| {
            pipeline.as_ref().map_or(names.len() == 1, |name| *name == file.pipeline.name)
        };
        let sibling_names = names_to_run(&loaded.pipelines);
        let file = loaded.pipelines.into_iter().find(is_meant);
        let file = file.ok_or(Error::reject(format!(
            "choose a pipeline with --pipeline: {}",
            names.join(", ")
        )))?;
        Ok(Self {
            worker: loaded.worker,
            tree: file.tree,
            folder: file.folder,
            is_from_api: false,
            file: Some(file.path),
            sibling_names,
            earlier_names: Vec::new(),
            registry,
        })
    }

    /// Builds the pipeline as a worker would, with the history from `client` and from this machine.
    pub(super) fn actor(&self, client: Option<Arc<ReadOnlyClient>>) -> Result<Pipeline> {
        let file = self.build(self.tree.clone(), false);
        let file = file.map_err(|diagnostics| Error::reject(explain(&diagnostics)))?;
        let arguments = arguments_for(&file.pipeline.name, self.file.as_deref(), &self.worker);
        Ok(history_sources(client, self.sibling_names.clone()).attach(
            file,
            &self.worker,
            arguments,
        ))
    }

    /// Builds the pipeline as a read-only observer, which creates nothing.
    pub(super) fn observer(&self) -> Result<Pipeline> {
        let file = self.build(self.tree.clone(), true);
        file.map(|file| file.pipeline).map_err(|diagnostics| Error::reject(explain(&diagnostics)))
    }

    /// Builds an observer whose source fails if records are lost, whatever the file says.
    pub(super) fn strict_observer(&self) -> Result<PipelineFile> {
        let mut tree = self.tree.clone();
        if self.source_has("on_data_loss") {
            tree["source"]["on_data_loss"] = "fail".into();
        }
        let mut file = self.build(tree, true).map_err(|errors| Error::reject(explain(&errors)))?;
        file.pipeline.definition = config::digest(&self.tree);
        Ok(file)
    }

    /// Looks up the names that older dead letters of a renamed pipeline carry. Returns the client, if
    /// that needed one.
    pub(super) async fn find_earlier_names(&mut self) -> Result<Option<Arc<ReadOnlyClient>>> {
        if self.tree["renamed_from"].is_null() {
            return Ok(None);
        }
        let client = ReadOnlyClient::connect(&self.worker).await?.map(Arc::new);
        self.earlier_names = self.actor(client.clone())?.history.earlier_names().await?;
        Ok(client)
    }

    /// Whether the pipeline's source type has this key.
    pub(super) fn source_has(&self, key: &str) -> bool {
        let name = self.tree["source"]["type"].as_str().unwrap_or_default().to_lowercase();
        self.registry
            .schema(Role::Source, &name)
            .is_some_and(|schema| schema["properties"].get(key).is_some())
    }

    /// Builds an observer in which every stream has this `start`, and no end. The value `start` keeps
    /// the configured starts and end. Errors name the command-line option `flag`.
    pub(super) fn starting_at(&self, start: &str, flag: &str) -> Result<Pipeline> {
        self.between(start, flag, None)
    }

    /// Like [`starting_at`](Self::starting_at), with the `end` of the option `--to`.
    pub(super) fn between(&self, start: &str, flag: &str, end: Option<&str>) -> Result<Pipeline> {
        let mut tree = self.tree.clone();
        if start != "start" {
            self.set_start(&mut tree, start, flag)?;
        }
        match end {
            Some(_) if !self.source_has("end") => {
                return Err(Error::reject("this source has no `end`; leave out --to"));
            }
            Some("end") if self.tree["source"]["end"].is_null() => {
                return Err(Error::reject(
                    "the pipeline sets no `end`; give --to a time, or `now`",
                ));
            }
            Some("end") => tree["source"]["end"] = self.tree["source"]["end"].clone(),
            Some(end) => tree["source"]["end"] = end.into(),
            None => {}
        }
        self.build(tree, true).map(|file| file.pipeline).map_err(|diagnostics| {
            Error::reject(
                explain(&diagnostics).replace("source.start", flag).replace("source.end", "--to"),
            )
        })
    }

    fn set_start(&self, tree: &mut Value, start: &str, flag: &str) -> Result<()> {
        if !self.source_has("start") {
            return Err(Error::reject(format!(
                "this source always starts at its beginning; use `{flag} start`"
            )));
        }
        let lists = tree["source"].as_object_mut().into_iter().flat_map(|keys| keys.values_mut());
        for entry in
            lists.filter_map(Value::as_array_mut).flatten().filter_map(Value::as_object_mut)
        {
            entry.remove("start");
        }
        tree["source"]["start"] = start.into();
        tree["source"].as_object_mut().and_then(|keys| keys.remove("end"));
        Ok(())
    }

    fn build(&self, tree: Value, is_observer: bool) -> Result<PipelineFile, Vec<Diagnostic>> {
        if self.is_from_api {
            api_policy::check(&tree, &self.worker)?;
        }
        let mut document = Document::stored(tree, &self.folder, self.is_from_api);
        document.is_observer = is_observer;
        document.earlier_names.clone_from(&self.earlier_names);
        PipelineFile::build(&document, &self.worker, self.registry)
    }
}
