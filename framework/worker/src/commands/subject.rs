//! Finds and builds the pipeline that a `tap`, `offsets` or `dlq` command operates on.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use serde_json::Value;
use shardgate_api::{Error, Registry, Result, Role};
use shardgate_runtime::Pipeline;

use super::{history_sources, names_to_run, some_pipelines, wrong};
use crate::api::policy;
use crate::cluster::catalog::Manager;
use crate::cluster::{Visitor, explain};
use crate::files::document::Document;
use crate::files::{self, Mistake, PipelineFile, WorkerFile, check_name};
use crate::offsets::arguments_for;

#[derive(Args)]
pub(crate) struct Which {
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

pub(super) struct Subject<'a> {
    pub worker: WorkerFile,
    /// The definition, with `${...}` not expanded.
    pub tree: Value,
    folder: PathBuf,
    is_from_api: bool,
    /// `None` if the pipeline was found in the cluster.
    file: Option<PathBuf>,
    /// The names of the pipelines that were loaded with this one and are not stopped.
    neighbours: BTreeSet<String>,
    /// The pipeline's names before the one in `renamed_from`. Empty until a command looks them up.
    pub earlier_names: Vec<String>,
    registry: &'a Registry,
}

impl<'a> Subject<'a> {
    pub(super) async fn find(which: &Which, registry: &'a Registry) -> Result<Self> {
        let Which { path, pipeline, config, .. } = which;
        let name = path.to_string_lossy();
        let has_extension = [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end));
        if config.is_some() && !path.exists() && check_name(&name).is_ok() && !has_extension {
            let worker = files::load(&[], config.as_deref(), registry).map_err(wrong)?.worker;
            if worker.kafka.is_none() {
                return Err(Error::reject(format!(
                    "{name} is no file, and the worker file has no `kafka` in which to look for it"
                )));
            }
            let stored = Visitor::enter(&worker)
                .await?
                .and_then(|visitor| visitor.catalog.definition(&name));
            let stored = stored.ok_or(Error::reject(format!(
                "{name} is neither a file nor a pipeline of the cluster"
            )))?;
            let folder = stored.folder.unwrap_or_else(|| worker.folder().to_owned());
            let is_from_api = stored.managed_by == Manager::Api;
            let (tree, neighbours) = (stored.pipeline, BTreeSet::new());
            return Ok(Self {
                worker,
                tree,
                folder,
                is_from_api,
                file: None,
                neighbours,
                earlier_names: Vec::new(),
                registry,
            });
        }
        let loaded =
            some_pipelines(files::load(std::slice::from_ref(path), config.as_deref(), registry))?;
        let names: Vec<_> =
            loaded.pipelines.iter().map(|file| file.pipeline.name.clone()).collect();
        let is_meant = |file: &PipelineFile| {
            pipeline.as_ref().map_or(names.len() == 1, |name| *name == file.pipeline.name)
        };
        let neighbours = names_to_run(&loaded.pipelines);
        let file = loaded.pipelines.into_iter().find(is_meant);
        let file =
            file.ok_or(Error::reject(format!("choose one with --pipeline: {}", names.join(", "))))?;
        Ok(Self {
            worker: loaded.worker,
            tree: file.tree,
            folder: file.folder,
            is_from_api: false,
            file: Some(file.path),
            neighbours,
            earlier_names: Vec::new(),
            registry,
        })
    }

    /// Builds the pipeline as a worker would, with the history from `client` and from this machine.
    pub(super) fn actor(&self, visitor: Option<Arc<Visitor>>) -> Result<Pipeline> {
        let file = self.build(self.tree.clone(), false);
        let file = file.map_err(|mistakes| Error::reject(explain(&mistakes)))?;
        let arguments = arguments_for(&file.pipeline.name, self.file.as_deref(), &self.worker);
        Ok(history_sources(visitor, self.neighbours.clone()).attach(file, &self.worker, arguments))
    }

    /// Builds the pipeline as a read-only observer, which creates nothing.
    pub(super) fn observer(&self) -> Result<Pipeline> {
        let file = self.build(self.tree.clone(), true);
        file.map(|file| file.pipeline).map_err(|mistakes| Error::reject(explain(&mistakes)))
    }

    /// Whether the pipeline's source type has the key `start`.
    pub(super) fn has_start(&self) -> bool {
        let name = self.tree["source"]["type"].as_str().unwrap_or_default().to_lowercase();
        self.registry
            .schema(Role::Source, &name)
            .is_some_and(|schema| schema["properties"].get("start").is_some())
    }

    /// Builds an observer in which every stream has this `start`. The value `start` keeps the
    /// configured starts. Errors name the command-line option `flag`.
    pub(super) fn starting_at(&self, start: &str, flag: &str) -> Result<Pipeline> {
        if start == "start" {
            return self.observer();
        }
        if !self.has_start() {
            return Err(Error::reject(format!(
                "this source always starts at its beginning; use `{flag} start`"
            )));
        }
        let mut tree = self.tree.clone();
        let lists = tree["source"].as_object_mut().into_iter().flat_map(|keys| keys.values_mut());
        for entry in
            lists.filter_map(Value::as_array_mut).flatten().filter_map(Value::as_object_mut)
        {
            entry.remove("start");
        }
        tree["source"]["start"] = start.into();
        self.build(tree, true)
            .map(|file| file.pipeline)
            .map_err(|mistakes| Error::reject(explain(&mistakes).replace("source.start", flag)))
    }

    fn build(&self, tree: Value, is_observer: bool) -> Result<PipelineFile, Vec<Mistake>> {
        if self.is_from_api {
            policy::check(&tree, &self.worker)?;
        }
        let mut document = Document::stored(tree, &self.folder, self.is_from_api);
        document.is_observer = is_observer;
        document.earlier_names.clone_from(&self.earlier_names);
        PipelineFile::build(&document, &self.worker, self.registry)
    }
}
