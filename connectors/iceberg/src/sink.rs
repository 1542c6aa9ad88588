//! The sink, which opens writers, publishes their files, and removes those that were never committed.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use shardgate_api::{
    Budget, Checklist, Delivery, Error, Need, Record, Result, Sink, Value, Writer, WriterId,
    async_trait,
};
use shardgate_objects::BUFFER_BYTES;

use crate::catalog::name::TableName;
use crate::commit::token::Token;
use crate::commit::{Publisher, lock, staging};
use crate::config::Settings;
use crate::preflight;
use crate::write::layout::Layout;
use crate::write::{IcebergWriter, KEY_BYTES, replaced_key};

pub(crate) const MAX_CONCURRENT_CALLS: usize = 16;
pub(crate) const CONCURRENT_TABLES: usize = 4;

/// The memory budget for encoding and uploading the files of all tasks together.
const UPLOAD_BYTES: usize = 28 << 20;

/// One record can take this much memory: parsed, as a row, and laid out in columns.
const RECORD_BYTES: usize = 3 * (32 << 20);

/// What the writers share with the sink.
pub(crate) struct Shared {
    pub settings: Settings,
    pub uploads: Budget,
    /// By task: the tables in which its earlier writers may have left files.
    unswept: Mutex<HashMap<u32, BTreeSet<TableName>>>,
}

impl Shared {
    pub(crate) fn note_use(&self, task: u32, name: &TableName) {
        lock(&self.unswept).entry(task).or_default().insert(name.clone());
    }
}

pub(crate) struct IcebergSink {
    shared: Arc<Shared>,
    publishers: Mutex<HashMap<TableName, Arc<Publisher>>>,
    layouts: Mutex<HashMap<TableName, Arc<Layout>>>,
}

impl IcebergSink {
    pub(crate) fn new(settings: Settings) -> Self {
        let shared =
            Shared { settings, uploads: Budget::new(UPLOAD_BYTES), unswept: Mutex::default() };
        Self { shared: shared.into(), publishers: Mutex::default(), layouts: Mutex::default() }
    }

    fn publisher(&self, name: &TableName) -> Arc<Publisher> {
        Arc::clone(lock(&self.publishers).entry(name.clone()).or_default())
    }

    /// A replay asks for each record of the source, so each table is loaded only once.
    async fn layout(&self, name: TableName) -> Result<Option<Arc<Layout>>> {
        if let Some(layout) = lock(&self.layouts).get(&name) {
            return Ok(Some(Arc::clone(layout)));
        }
        let settings = &self.shared.settings;
        let Some(table) = settings.catalog.load(&name).await? else { return Ok(None) };
        let layout = Arc::new(Layout::new(settings, &table)?);
        lock(&self.layouts).insert(name, Arc::clone(&layout));
        Ok(Some(layout))
    }

    async fn publish_one(&self, token: &Value) -> Result<()> {
        let token = Token::deserialize(token).map_err(|_| {
            Error::fail(
                "output for another sink is committed, and not yet published. Run the pipeline with its \
                 former sink once, or reset its offsets",
            )
        })?;
        self.publisher(&token.table).publish(&self.shared.settings, token).await
    }
}

#[async_trait]
impl Sink for IcebergSink {
    async fn open(&self, id: WriterId) -> Result<Box<dyn Writer>> {
        Ok(Box::new(IcebergWriter::new(Arc::clone(&self.shared), id).await?))
    }

    fn delivery(&self) -> Delivery {
        Delivery::ExactlyOnce
    }

    fn default_commit_interval(&self) -> Duration {
        Duration::from_mins(1)
    }

    fn task_memory(&self) -> usize {
        BUFFER_BYTES
            + UPLOAD_BYTES
            + RECORD_BYTES
            + if self.shared.settings.is_upsert { KEY_BYTES } else { 0 }
    }

    async fn publish(&self, tokens: &[Value]) -> Result<()> {
        let commits: Vec<_> = tokens.iter().map(|token| self.publish_one(token)).collect();
        stream::iter(commits).buffer_unordered(CONCURRENT_TABLES).try_collect().await
    }

    async fn discard_before(&self, id: WriterId) -> Result<()> {
        let settings = &self.shared.settings;
        let unswept = lock(&self.shared.unswept).remove(&id.task);
        let mut names = unswept.unwrap_or_default();
        names.extend(settings.target.fixed());
        let sweeps: Vec<_> = names
            .iter()
            .map(|name| {
                staging::discard_before(settings, name, self.publisher(name).recent_access(), id)
            })
            .collect();
        stream::iter(sweeps).buffer_unordered(CONCURRENT_TABLES).try_collect().await
    }

    fn replaces_by_key(&self) -> bool {
        self.shared.settings.is_upsert
    }

    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut keys = Vec::new();
        for record in records {
            let layout = match self
                .shared
                .settings
                .target
                .for_topic(record.topic.as_deref().unwrap_or_default())
            {
                Ok(name) => self.layout(name).await?,
                Err(_) => None,
            };
            keys.push(layout.and_then(|layout| replaced_key(&layout, record)));
        }
        Ok(keys)
    }

    async fn check(&self, list: &mut Checklist) {
        preflight::check(&self.shared.settings, list).await;
    }

    fn needs(&self) -> Vec<Need> {
        preflight::needs(&self.shared.settings)
    }
}
