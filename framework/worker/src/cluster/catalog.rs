//! The catalog: the topic that stores pipeline definitions and desired states.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardgate_api::Result;
use shardgate_kafka::{Contents, Table};
use tokio::sync::watch;

use super::entries::{below, decode, encode, key, values_below};
use crate::config::{PipelineFile, State, digest};
use crate::history::Run;

/// Takes the place of a task number in the key of a request to restart the whole pipeline.
const WHOLE: &str = "pipeline";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ManagedBy {
    File,
    Api,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Definition {
    pub managed_by: ManagedBy,
    pub revision: u64,
    /// The `state` in the pipeline's file. It becomes the desired state only when it changes.
    pub state: State,
    /// Set once no worker has had the pipeline's file for a whole session timeout.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_removed: bool,
    /// The folder of the pipeline's file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<PathBuf>,
    /// The flat config as it was sent to the API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<BTreeMap<String, String>>,
    /// The pipeline's tree, with `${...}` not expanded.
    pub pipeline: Value,
}

impl Definition {
    pub(crate) fn of(file: &PipelineFile) -> Self {
        Self {
            managed_by: ManagedBy::File,
            revision: file.revision,
            state: file.state,
            is_removed: false,
            folder: Some(file.folder.to_string_lossy().into_owned().into()),
            config: None,
            pipeline: file.tree.clone(),
        }
    }

    pub(crate) fn name(&self) -> &str {
        self.pipeline["name"].as_str().unwrap_or_default()
    }

    pub(crate) fn digest(&self) -> String {
        digest(&self.pipeline)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Desired {
    state: State,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Logger {
    level: String,
}

/// The offset of the latest restart request for the pipeline (`None`) and for each task.
pub(crate) type Restarts = BTreeMap<Option<u32>, i64>;

pub(crate) struct Catalog {
    table: Table,
    contents: watch::Receiver<Contents>,
}

impl Catalog {
    pub(super) fn new(table: Table) -> Self {
        Self { contents: table.contents(), table }
    }

    pub(super) fn changes(&self) -> watch::Receiver<Contents> {
        self.table.contents()
    }

    /// Waits until everything written to the topic so far has been read.
    pub(crate) async fn sync(&self) -> Result<()> {
        self.table.sync().await
    }

    /// A lower bound for the offset of the next entry.
    pub(super) fn end(&self) -> i64 {
        self.contents.borrow().end
    }

    /// The names of all pipelines, including those whose definition cannot be decoded.
    pub(crate) fn names(&self) -> Vec<String> {
        below(&self.contents.borrow(), &["definition"]).map(|(name, _)| name).collect()
    }

    pub(crate) fn definitions(&self) -> impl Iterator<Item = Definition> {
        self.names().into_iter().filter_map(|name| self.definition(&name))
    }

    pub(crate) fn definition(&self, name: &str) -> Option<Definition> {
        let definition: Definition =
            decode(&self.contents.borrow().cells.get(&key(&["definition", name]))?.value)?;
        (definition.name() == name).then_some(definition)
    }

    /// The desired state. A missing or undecodable state counts as stopped.
    pub(crate) fn state(&self, name: &str) -> State {
        let contents = self.contents.borrow();
        let desired = contents
            .cells
            .get(&key(&["state", name]))
            .and_then(|cell| decode::<Desired>(&cell.value));
        desired.map_or(State::Stopped, |desired| desired.state)
    }

    pub(super) fn restarts(&self, name: &str) -> Restarts {
        below(&self.contents.borrow(), &["restart", name])
            .map(|(task, cell)| (task.parse().ok(), cell.offset))
            .collect()
    }

    /// The log levels that were set for all workers at or after the offset `since`.
    pub(super) fn levels(&self, since: i64) -> Vec<(String, String)> {
        let contents = self.contents.borrow();
        let fresh = below(&contents, &["logger"]).filter(|(_, cell)| cell.offset >= since);
        fresh
            .filter_map(|(name, cell)| Some((name, decode::<Logger>(&cell.value)?.level)))
            .collect()
    }

    /// The history entries of the pipeline `name`, or of all pipelines. They are kept after a
    /// definition is deleted.
    pub(crate) fn runs(&self, name: Option<&str>) -> Vec<Run> {
        values_below(&self.contents.borrow(), &Vec::from_iter(["run"].into_iter().chain(name)))
    }

    pub(crate) async fn put_run(&self, run: &Run) -> Result<()> {
        if self.runs(Some(&run.name)).contains(run) {
            return Ok(());
        }
        self.table.write(vec![(key(&["run", &run.name, &run.store_digest()]), encode(run))]).await
    }

    /// Writes each state before its definition, so that a pipeline that is created stopped never
    /// runs.
    pub(crate) async fn put(&self, definitions: &[(&Definition, Option<State>)]) -> Result<()> {
        let writes = definitions.iter().flat_map(|(definition, state)| {
            let state =
                state.map(|state| (key(&["state", definition.name()]), encode(&Desired { state })));
            state.into_iter().chain([(key(&["definition", definition.name()]), encode(definition))])
        });
        self.table.write(writes.collect()).await
    }

    pub(crate) async fn set_state(&self, name: &str, state: State) -> Result<()> {
        self.table.write(vec![(key(&["state", name]), encode(&Desired { state }))]).await
    }

    /// Asks every worker to rebuild the pipeline and to restart `tasks`.
    pub(crate) async fn restart(&self, name: &str, tasks: &[u32]) -> Result<()> {
        // The pipeline's entry comes first. Otherwise a task could restart before the rebuild.
        let parts = [WHOLE.into()].into_iter().chain(tasks.iter().map(u32::to_string));
        self.table
            .write(parts.map(|part| (key(&["restart", name, &part]), encode(&()))).collect())
            .await
    }

    pub(crate) async fn set_level(&self, logger: &str, level: String) -> Result<()> {
        self.table.write(vec![(key(&["logger", logger]), encode(&Logger { level }))]).await
    }

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        let mut keys = vec![key(&["definition", name]), key(&["state", name])];
        keys.extend(
            below(&self.contents.borrow(), &["restart", name])
                .map(|(part, _)| key(&["restart", name, &part])),
        );
        self.table.write(keys.into_iter().map(|key| (key, None)).collect()).await
    }
}
