//! The writer, which groups a task's records into objects and uploads them to the staging folder.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use shardgate_api::{
    Budget, Error, Record, Result, Value, Writer, Written, async_trait, with_deadline,
    without_deadline,
};
use shardgate_objects::{PART_BYTES, Spool, Spooled};

use crate::bucket::Bucket;
use crate::config::Settings;
use crate::encoding::{Content, Encoder};
use crate::layout::Place;
use crate::sink::{MAX_CONCURRENT_CALLS, Token};

/// A task commits when it has this many objects open.
const MAX_OBJECTS: usize = 10_000;
const MAX_CACHED_INDEXES: usize = 20_000;

/// How long one part of an upload may take. The client's own timeout for a request and its retries
/// is shorter.
const PART_DEADLINE: Duration = Duration::from_mins(3);

pub(crate) struct S3Writer {
    uploader: Uploader,
    task: u32,
    /// Each object's label is its folder and its format.
    spool: Spool<(String, Content)>,
    encoder: Encoder,
    /// When the current records were first passed to `write`. The time is kept for the records that
    /// follow a rejected one.
    offered_at: Option<Instant>,
    /// The index of the object for each folder and [`Content::id`].
    objects: HashMap<(String, usize), usize>,
    /// A cache of the same indexes by place and content id.
    index_cache: HashMap<(Place, usize), usize>,
    /// The timestamp in the latest object names. It only increases, so that names sort in commit
    /// order.
    last_time: i64,
}

struct Uploader {
    settings: Arc<Settings>,
    bucket: Arc<Bucket>,
    budget: Budget,
    staging_folder: String,
}

impl S3Writer {
    pub(crate) async fn new(
        settings: Arc<Settings>,
        bucket: Arc<Bucket>,
        budget: Budget,
        task: u32,
        staging_folder: String,
    ) -> Result<Self> {
        let spool = Spool::new(&settings.spool_folder).await?;
        let encoder = Encoder::new(settings.encoding.clone());
        let uploader = Uploader { settings, bucket, budget, staging_folder };
        Ok(Self {
            uploader,
            task,
            spool,
            encoder,
            offered_at: None,
            objects: HashMap::new(),
            index_cache: HashMap::new(),
            last_time: 0,
        })
    }

    fn object_for(&mut self, record: &Record, content: Content, now: i64) -> Result<usize, String> {
        let layout = &self.uploader.settings.layout;
        let place =
            layout.place(record, now).map_err(|cause| format!("it has no usable path: {cause}"))?;
        let cache_key = (place, content.id());
        if let Some(index) = self.index_cache.get(&cache_key) {
            return Ok(*index);
        }
        let folder = layout.folder(&cache_key.0);
        let folder = folder.map_err(|error| format!("it has no usable path: {error}"))?;
        let index = *self
            .objects
            .entry((folder, content.id()))
            .or_insert_with_key(|(folder, _)| self.spool.add((folder.clone(), content)));
        if self.index_cache.len() >= MAX_CACHED_INDEXES {
            self.index_cache.clear();
        }
        // Do not cache long topics. A topic's length is unchecked if the path does not contain it.
        self.index_cache.extend((cache_key.0.text_bytes() < 256).then_some((cache_key, index)));
        Ok(index)
    }
}

#[async_trait]
impl Writer for S3Writer {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        let (now, mut line) = (Timestamp::now().as_millisecond(), Vec::new());
        let offered_at = self.offered_at.take().unwrap_or_else(Instant::now);
        let mut written = Written::All;
        for (index, record) in records.iter().enumerate() {
            let content = self.encoder.write(record, offered_at, &mut line).await?;
            match content.and_then(|content| self.object_for(record, content, now)) {
                Ok(object) => self.spool.append(object, &line),
                Err(reason) => {
                    written = Written::Until(index, reason);
                    self.offered_at = (index + 1 < records.len()).then_some(offered_at);
                    break;
                }
            }
            self.spool.spill().await?;
        }
        Ok(written)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    async fn prepare(&mut self) -> Result<Vec<Value>> {
        (self.objects, self.index_cache) = Default::default();
        self.last_time = Timestamp::now().as_millisecond().max(self.last_time + 1);
        let time = Timestamp::from_millisecond(self.last_time).map_err(Error::fail)?;
        let Settings { pipeline, compression, .. } = &*self.uploader.settings;
        // A name must never repeat, even if the clock goes back or checkpoints were lost.
        let stem = format!(
            "{}-{pipeline}-{}-{:08x}",
            time.strftime("%Y%m%dT%H%M%S%.3fZ"),
            self.task,
            fastrand::u32(..)
        );
        let objects = self.spool.take().into_iter().enumerate();
        let uploads = objects.map(|(index, ((folder, content), object))| {
            let name = format!("{stem}-{index:05}.{}", content.extension(*compression));
            self.uploader.upload(object, content, folder, name)
        });
        let uploads: Vec<_> = uploads.collect();
        let tokens =
            stream::iter(uploads).buffer_unordered(MAX_CONCURRENT_CALLS).try_collect().await?;
        self.spool.clear().await.map(|()| tokens)
    }

    fn wants_commit(&self) -> bool {
        let settings = &self.uploader.settings;
        self.objects.len() >= MAX_OBJECTS
            || self.spool.is_full(settings.roll_size, settings.spool_limit)
    }
}

impl Uploader {
    async fn upload(
        &self,
        object: Spooled,
        content: Content,
        folder: String,
        name: String,
    ) -> Result<Value> {
        let Self { settings, budget, staging_folder, .. } = self;
        let token = Token {
            url: settings.address.url.clone(),
            // Remove the extension, because readers such as DuckDB would otherwise find the files
            // below `_shardgate/`.
            hidden: format!("{staging_folder}/{}", name.replace('.', "_")),
            object: format!("{folder}{name}"),
        };
        let packing = content.packing_memory(object.bytes);
        // This wait always ends, because the uploads that hold the budget have their own deadlines.
        let memory = budget.reserve(object.bytes.min(PART_BYTES) as usize + packing);
        let _memory = without_deadline(memory).await;
        let sent = with_deadline(PART_DEADLINE, self.send(object, content, &token)).await;
        sent.ok_or_else(|| {
            let (url, seconds) = (&token.url, PART_DEADLINE.as_secs());
            Error::retry(format!(
                "an upload to {url} has made no progress for {seconds} s, and was given up"
            ))
        })??;
        serde_json::to_value(token).map_err(Error::fail)
    }

    async fn send(&self, object: Spooled, content: Content, token: &Token) -> Result<()> {
        let Self { settings, bucket, .. } = self;
        let (bytes, compression) = (object.bytes, settings.compression);
        let parts = object.into_parts(move |spooled| content.pack(spooled, bytes, compression));
        bucket.upload(&token.hidden, parts.await?).await
    }
}
