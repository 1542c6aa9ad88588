//! Writes one table's data files, delete file and manifests for a commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use shardgate_api::{Error, Result, WriterId, with_deadline, without_deadline};
use shardgate_formats::parquet::{self, GROUP_BYTES, ParquetFile};
use shardgate_objects::{PART_BYTES, Spool, Spooled};

use super::OpenFile;
use super::layout::Layout;
use super::state::WriterState;
use super::statistics::describe;
use crate::catalog::table::Table;
use crate::commit::manifest::{FileEntry, Manifest, family};
use crate::commit::marker::Marker;
use crate::commit::staging::StagingRecord;
use crate::commit::token::{NewManifest, Token};
use crate::commit::with_unpartitioned_spec;
use crate::sink::{MAX_CONCURRENT_CALLS, Shared};

/// How long one part of an upload may take. The client's own timeout is shorter.
const PART_DEADLINE: Duration = Duration::from_mins(3);

/// A writer whose upload takes longer may have been replaced long ago.
const SHORT_UPLOAD: Duration = Duration::from_secs(2);

/// The approximate memory of a file's writer apart from its rows, and of each column in it.
const WRITER_BYTES: usize = 512 << 10;
const COLUMN_BYTES: usize = 32 << 10;

pub(super) struct Upload<'a> {
    pub shared: &'a Shared,
    pub writer: WriterId,
    pub state: &'a WriterState,
    pub layout: Arc<Layout>,
    pub files: Vec<(OpenFile, Spooled)>,
    /// The keys whose older rows are deleted.
    pub keys: Vec<Box<[u8]>>,
    pub truncates: bool,
}

/// The files that share a manifest.
struct Group {
    layout: Arc<Layout>,
    spec_id: i32,
    deletes: bool,
    /// Each with its URL.
    files: Vec<(String, OpenFile, Spooled)>,
}

impl Upload<'_> {
    pub(super) async fn run(self) -> Result<Token> {
        let Self { shared, writer, state, layout, files, keys, truncates } = self;
        let (settings, started) = (&shared.settings, Instant::now());
        let mut table = settings.catalog.load_same(&layout.name, &layout.uuid).await?;
        let (after, accepted_loss) = state.position(&table, writer.task)?;
        if files.iter().any(|(file, _)| file.layout.would_lose_values(&table, settings)) {
            return Err(Error::retry(format!(
                "someone has changed the columns of {}, so the last rows are written again",
                layout.name
            )));
        }
        let id = format!("{:016x}", fastrand::u64(..));

        let mut parts: Vec<_> = files.into_iter().map(|(file, rows)| (file, rows, false)).collect();
        // A truncation leaves no older row to delete.
        if !keys.is_empty() && !truncates {
            table = with_unpartitioned_spec(settings, table).await?;
            parts.extend(
                spool_keys(shared, &layout, keys).await?.map(|(file, rows)| (file, rows, true)),
            );
        }
        let (mut groups, data_folder) = (BTreeMap::new(), table.folder("data"));
        let stem =
            format!("{}-{}-{id}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"), writer.task);
        for (index, (file, rows, deletes)) in parts.into_iter().enumerate() {
            let spec_id =
                table.unpartitioned_spec().filter(|_| deletes).unwrap_or(file.layout.spec_id);
            let family =
                family(spec_id, if deletes { &[] } else { &file.layout.partitioners }, deletes);
            let url = format!("{}/{family}-{id}.avro", table.folder("metadata"));
            let group = groups.entry(url).or_insert_with(|| Group {
                layout: Arc::clone(&file.layout),
                spec_id,
                deletes,
                files: Vec::new(),
            });
            // Files are in the order of their layouts, and the manifest should have the newest schema.
            group.layout = Arc::clone(&file.layout);
            let suffix = if deletes { "-deletes" } else { "" };
            group.files.push((
                format!("{data_folder}/{stem}-{index:05}{suffix}.parquet"),
                file,
                rows,
            ));
        }

        let urls = groups
            .iter()
            .flat_map(|(url, group)| group.files.iter().map(|(url, ..)| url).chain([url]));
        let mut record =
            StagingRecord { after, uuid: table.uuid(), files: urls.cloned().collect() };
        record.write(settings, &table, writer, &id).await?;
        let mut manifests = Vec::new();
        for (url, group) in groups {
            manifests.push(group.upload(shared, &table, url).await?);
        }
        // If this writer was replaced meanwhile, its successor has removed the record and only some files.
        if started.elapsed() > SHORT_UPLOAD {
            table = settings.catalog.load_same(&layout.name, &layout.uuid).await?;
            record.after = Marker::read(&table, &settings.owner)?.count(writer.task);
        }
        let staging = record.write(settings, &table, writer, &id).await?;
        let (name, uuid, owner) = (table.name, record.uuid, settings.owner.clone());
        Ok(Token {
            table: name,
            uuid,
            owner,
            task: writer.task,
            id,
            after,
            accepted_loss,
            truncates,
            manifests,
            staging,
        })
    }
}

async fn spool_keys(
    shared: &Shared,
    layout: &Arc<Layout>,
    keys: Vec<Box<[u8]>>,
) -> Result<Option<(OpenFile, Spooled)>> {
    let mut spool = Spool::new(&shared.settings.spool_folder).await?;
    let (layout, rows) = (Arc::clone(layout), keys.len() as u32);
    let file = spool.add(OpenFile {
        layout,
        partition: Vec::new(),
        rows,
        superseded: Vec::new(),
        is_truncated: false,
    });
    for key in keys {
        spool.append(file, &key);
        spool.spill().await?;
    }
    Ok(spool.take().pop())
}

impl Group {
    async fn upload(self, shared: &Shared, table: &Table, url: String) -> Result<NewManifest> {
        let Self { layout, spec_id, deletes, files } = self;
        let partitioners = if deletes { &[][..] } else { &layout.partitioners };
        let mut manifest = Manifest::new(&layout.schema, spec_id, partitioners, deletes);
        let (count, mut rows, mut bytes) = (files.len() as u32, 0, 0);
        let upload = |(url, file, spooled)| {
            Box::pin(upload_file(shared, table, url, file, spooled, deletes))
        };
        let mut entries =
            stream::iter(files).map(upload).buffer_unordered(MAX_CONCURRENT_CALLS).boxed();
        while let Some(entry) = entries.try_next().await? {
            manifest.add(&entry);
            (rows, bytes) = (rows + entry.rows, bytes + entry.bytes);
        }
        let (length, partitions) = (manifest.bytes.len() as i64, manifest.partitions());
        shared.settings.storage.files(&table.access).write(&url, manifest.bytes).await?;
        Ok(NewManifest {
            path: url,
            length,
            deletes,
            spec_id,
            files: count,
            rows,
            bytes,
            partitions,
        })
    }
}

async fn upload_file(
    shared: &Shared,
    table: &Table,
    url: String,
    file: OpenFile,
    rows: Spooled,
    deletes: bool,
) -> Result<FileEntry> {
    let OpenFile { layout, partition, superseded, .. } = file;
    let overhead = WRITER_BYTES + COLUMN_BYTES * layout.schema.field_id_to_fields().len();
    let memory = overhead + (4 * rows.bytes as usize).min(2 * GROUP_BYTES + PART_BYTES as usize);
    // This wait always ends, because the uploads that hold the budget have their own deadlines.
    let _memory = without_deadline(shared.uploads.reserve(memory)).await;
    let own = Arc::clone(&layout);
    let encode = move |rows| {
        let columns: &parquet::Table =
            own.key.as_ref().filter(|_| deletes).map_or(&own.columns, |key| &key.columns);
        Ok(ParquetFile::new(columns, rows, own.compression)?.without_rows(superseded))
    };
    let send = async {
        shared
            .settings
            .storage
            .files(&table.access)
            .upload(&url, rows.into_parts(encode).await?)
            .await
    };
    let (bytes, written) = with_deadline(PART_DEADLINE, send).await.ok_or_else(|| {
        Error::retry(format!(
            "an upload for {} has made no progress for {} s",
            table.name,
            PART_DEADLINE.as_secs()
        ))
    })??;
    let footer = written.footer().ok_or_else(|| Error::retry("a Parquet file has no footer"))?;
    Ok(FileEntry {
        url,
        partition,
        bytes,
        equality_ids: deletes.then(|| layout.key_ids()),
        ..describe(&layout, footer)
    })
}
