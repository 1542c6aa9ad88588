//! The writer, which sorts a task's records into files until the commit.

mod adaptation;
mod change;
pub(crate) mod layout;
pub(crate) mod state;
mod statistics;
mod upload;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use futures_util::{StreamExt, TryStreamExt, stream};
use iceberg::spec::Datum;
use shardgate_api::schema::Schema;
use shardgate_api::{Error, Record, Result, Value, Writer, WriterId, Written, async_trait};
use shardgate_objects::Spool;

use self::adaptation::Adaptation;
pub(crate) use self::change::replaced_key;
use self::change::{Change, Converter};
use self::layout::Layout;
use self::state::WriterState;
use self::upload::Upload;
use crate::catalog::name::TableName;
use crate::sink::{CONCURRENT_TABLES, Shared};

/// A task commits when a file's rows have this size, before they are encoded and compressed.
const FILE_BYTES: u64 = 512 << 20;

/// A task commits when the keys of its upserts take this much memory.
pub(crate) const KEY_BYTES: usize = 32 << 20;
const BYTES_PER_KEY: usize = 96;

/// A task commits when it has this many tables open.
const MAX_OPEN_TABLES: usize = 200;
const MAX_CHECKED_SCHEMAS: usize = 100;

/// Someone may have changed a table's columns, so older ones are read again.
const LAYOUT_FRESH_FOR: Duration = Duration::from_secs(60);

/// The label of a data file in the spool.
struct OpenFile {
    layout: Arc<Layout>,
    partition: Vec<Option<Datum>>,
    rows: u32,
    /// The numbers of the rows that later records have replaced or deleted.
    superseded: Vec<u32>,
    is_truncated: bool,
}

impl OpenFile {
    fn has_rows(&self) -> bool {
        !self.is_truncated && self.superseded.len() < self.rows as usize
    }
}

/// What a task has written to one table since its last commit.
#[derive(Default)]
struct Changes {
    /// The index of each data file in the spool, by its layout's address and its partition.
    files: HashMap<(usize, Vec<Option<Datum>>), usize, RandomState>,
    /// For upserts: each changed key, with the file and the number of its latest row.
    keys: HashMap<Box<[u8]>, Option<(usize, u32)>, RandomState>,
    truncates: bool,
}

struct OpenTable {
    layout: Arc<Layout>,
    converter: Converter,
    /// The declared schemas that the table was evolved for.
    checked: HashSet<Schema, RandomState>,
    changes: Changes,
}

pub(crate) struct IcebergWriter {
    shared: Arc<Shared>,
    id: WriterId,
    state: WriterState,
    spool: Spool<OpenFile>,
    tables: HashMap<TableName, OpenTable, RandomState>,
    open_files: usize,
    key_bytes: usize,
    /// When the current records were first passed to `write`. It is kept for those after a rejected one.
    offered_at: Option<Instant>,
}

impl IcebergWriter {
    pub(crate) async fn new(shared: Arc<Shared>, id: WriterId) -> Result<Self> {
        Ok(Self {
            spool: Spool::new(&shared.settings.spool_folder).await?,
            state: WriterState::new(&shared.settings.owner),
            shared,
            id,
            tables: HashMap::default(),
            open_files: 0,
            key_bytes: 0,
            offered_at: None,
        })
    }

    /// Reads the table's columns. Returns false if the table does not exist and may be created.
    async fn load(&mut self, name: &TableName) -> Result<bool> {
        let settings = &self.shared.settings;
        let found = settings.catalog.load(name).await?;
        let Some(table) = self.state.check(name, found, self.id.task)? else {
            let missing =
                format!("the table {name} does not exist. Create it, or set `create_table: true`");
            return if settings.creates_tables { Ok(false) } else { Err(Error::retry(missing)) };
        };
        let layout = Layout::new(settings, &table)?;
        self.shared.note_use(self.id.task, name);
        match self.tables.get_mut(name) {
            Some(open) if open.layout.key_ids() != layout.key_ids() => {
                return Err(Error::retry(format!("the key columns of {name} have changed")));
            }
            Some(open) if open.layout.is_same_as(&layout) => open.layout.note_fresh(),
            Some(open) => (open.layout, open.checked) = (layout.into(), HashSet::default()),
            None => {
                let open = OpenTable {
                    layout: layout.into(),
                    converter: Converter::default(),
                    checked: HashSet::default(),
                    changes: Changes::default(),
                };
                self.tables.insert(name.clone(), open);
            }
        }
        Ok(true)
    }

    /// Writes the first of `records`. The others help to choose new columns. The inner error rejects it.
    async fn write_first(
        &mut self,
        name: &TableName,
        records: &[Record],
        offered_at: Instant,
    ) -> Result<Result<(), String>> {
        let (shared, record) = (Arc::clone(&self.shared), &records[0]);
        let adaptation = Adaptation { settings: &shared.settings, name, records };
        for _ in 0..adaptation::MAX_ATTEMPTS {
            let is_fresh = |open: &OpenTable| {
                offered_at.saturating_duration_since(open.layout.read_at()) < LAYOUT_FRESH_FOR
            };
            if !self.tables.get(name).is_some_and(is_fresh) && !self.load(name).await? {
                // There is no row to delete.
                if record.value.is_none() && shared.settings.is_upsert {
                    return Ok(Ok(()));
                }
                match adaptation.create().await? {
                    Ok(()) => continue,
                    rejected => return Ok(rejected),
                }
            }
            let Some(open) = self.tables.get_mut(name) else { continue };
            let declared = record.annotations.value_schema().filter(|_| shared.settings.evolves);
            let has_new_schema = declared.is_some_and(|schema| !open.checked.contains(schema));
            let converted = open.converter.convert(&open.layout, record);
            let needs_look = converted.is_err() || has_new_schema;
            if needs_look && open.layout.read_at() < offered_at {
                self.load(name).await?;
                continue;
            }
            if needs_look && shared.settings.evolves && record.value.is_some() {
                match adaptation.evolve(&open.layout).await? {
                    Ok(true) => {
                        self.load(name).await?;
                        continue;
                    }
                    Err(reason) if converted.is_err() => return Ok(Err(reason)),
                    _ if open.checked.len() >= MAX_CHECKED_SCHEMAS => open.checked.clear(),
                    _ => open.checked.extend(declared.filter(|_| converted.is_ok()).cloned()),
                }
            }
            let applied = match converted {
                Ok(change) => self.apply(name, change),
                Err(reason) => Ok(Err(reason)),
            };
            if let Some(open) = self.tables.get_mut(name) {
                open.converter.release_memory();
            }
            return applied;
        }
        Err(Error::retry(format!(
            "the table {name} keeps changing, or the catalog does not apply changes to it"
        )))
    }

    fn apply(&mut self, name: &TableName, change: Change) -> Result<Result<(), String>> {
        let Some(OpenTable { layout, converter, changes, .. }) = self.tables.get_mut(name) else {
            return Ok(Ok(()));
        };
        let place = match change {
            Change::Truncate if self.id.is_replay() => {
                return Ok(Err(
                    "it truncates its table, which in a replay would delete newer rows".into(),
                ));
            }
            Change::Truncate => {
                changes.files.values().for_each(|file| self.spool.label(*file).is_truncated = true);
                *changes = Changes { truncates: true, ..Changes::default() };
                return Ok(Ok(()));
            }
            Change::Delete => None,
            Change::Row(partition) => {
                let file = *changes
                    .files
                    .entry((Arc::as_ptr(layout).addr(), partition))
                    .or_insert_with_key(|(_, partition)| {
                        self.open_files += 1;
                        let (layout, partition) = (Arc::clone(layout), partition.clone());
                        self.spool.add(OpenFile {
                            layout,
                            partition,
                            rows: 0,
                            superseded: Vec::new(),
                            is_truncated: false,
                        })
                    });
                self.spool.append(file, &converter.row);
                let rows = &mut self.spool.label(file).rows;
                *rows += 1;
                Some((file, *rows - 1))
            }
        };
        if self.shared.settings.is_upsert {
            match changes.keys.insert(converter.key[..].into(), place) {
                Some(Some((file, row))) => {
                    self.spool.label(file).superseded.push(row);
                    self.key_bytes += 2 * size_of::<u32>();
                }
                Some(None) => {}
                None => self.key_bytes += BYTES_PER_KEY + 2 * converter.key.len(),
            }
        }
        let limit = self.shared.settings.max_partitions;
        let has_opened_file = place.is_some_and(|(_, row)| row == 0);
        if has_opened_file && changes.files.len() == limit + 1 && !layout.partitioners.is_empty() {
            let rows: usize =
                changes.files.values().map(|file| self.spool.label(*file).rows as usize).sum();
            if rows < 2 * changes.files.len() {
                return Err(Error::fail(format!(
                    "{rows} records go to more than {limit} partitions of {name}, so nearly each would get a \
                     file of its own. Partition the table more coarsely, or raise `max_partitions`"
                )));
            }
        }
        Ok(Ok(()))
    }
}

#[async_trait]
impl Writer for IcebergWriter {
    async fn restore(&mut self, states: &BTreeMap<u32, Value>) -> Result<()> {
        for (task, name) in self.state.restore(states, self.id.task) {
            self.shared.note_use(task, &name);
        }
        if let Some(name) = self.shared.settings.target.fixed() {
            self.load(&name).await?;
        }
        Ok(())
    }

    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        let offered_at = self.offered_at.take().unwrap_or_else(Instant::now);
        let mut index = 0;
        for run in records.chunk_by(|one, next| one.topic == next.topic) {
            let name =
                self.shared.settings.target.for_topic(run[0].topic.as_deref().unwrap_or_default());
            for first in 0..run.len() {
                let written = match &name {
                    Ok(name) => self.write_first(name, &run[first..], offered_at).await?,
                    Err(reason) => Err(reason.clone()),
                };
                if let Err(reason) = written {
                    self.offered_at = (index + 1 < records.len()).then_some(offered_at);
                    return Ok(Written::Until(index, reason));
                }
                self.spool.spill().await?;
                index += 1;
            }
        }
        Ok(Written::All)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    async fn prepare(&mut self) -> Result<Vec<Value>> {
        let mut files = HashMap::<_, Vec<_>>::new();
        for (file, rows) in self.spool.take().into_iter().filter(|(file, _)| file.has_rows()) {
            files.entry(file.layout.name.clone()).or_default().push((file, rows));
        }
        self.tables.retain(|_, OpenTable { changes, .. }| {
            changes.truncates || !changes.files.is_empty() || !changes.keys.is_empty()
        });
        let uploads: Vec<_> = self
            .tables
            .iter_mut()
            .map(|(name, open)| {
                let Changes { keys, truncates, .. } = std::mem::take(&mut open.changes);
                let upload = Upload {
                    shared: &self.shared,
                    writer: self.id,
                    state: &self.state,
                    layout: Arc::clone(&open.layout),
                    files: files.remove(name).unwrap_or_default(),
                    keys: keys.into_keys().collect(),
                    truncates,
                };
                upload.run()
            })
            .collect();
        let tokens: Vec<_> =
            stream::iter(uploads).buffer_unordered(CONCURRENT_TABLES).try_collect().await?;
        (self.open_files, self.key_bytes) = (0, 0);
        self.spool.clear().await?;
        for token in &tokens {
            self.state.note_commit(token);
            self.shared.note_use(self.id.task, &token.table);
        }
        tokens.iter().map(|token| serde_json::to_value(token).map_err(Error::fail)).collect()
    }

    fn state(&self) -> Option<Value> {
        self.state.to_stored()
    }

    fn wants_commit(&self) -> bool {
        let settings = &self.shared.settings;
        self.open_files > settings.max_partitions
            || self.key_bytes >= KEY_BYTES
            || self.tables.len() > MAX_OPEN_TABLES && self.open_files >= MAX_OPEN_TABLES
            || self.spool.is_full(FILE_BYTES, settings.spool_limit)
    }
}
