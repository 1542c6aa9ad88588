//! The sink, which publishes committed objects and deletes staged objects that were never
//! committed.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use shardgate_api::{
    Budget, Checklist, Delivery, Error, Need, Progress, Result, Sink, Value, Writer, WriterId,
    async_trait,
};
use shardgate_objects::BUFFER_BYTES;
use tokio::sync::OnceCell;

use crate::bucket::Bucket;
use crate::config::Settings;
use crate::writer::S3Writer;

pub(crate) const MAX_CONCURRENT_CALLS: usize = 16;

/// The memory budget for the upload parts and compressors of all tasks together.
const UPLOAD_BYTES: usize = 24 << 20;

/// Identifies one committed object. This is part of the stored format.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Token {
    pub url: String,
    pub hidden: String,
    pub object: String,
}

pub(crate) struct S3Sink {
    settings: Arc<Settings>,
    bucket: OnceCell<Arc<Bucket>>,
    uploads: Budget,
}

impl S3Sink {
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            settings: Arc::new(settings),
            bucket: OnceCell::new(),
            uploads: Budget::new(UPLOAD_BYTES),
        }
    }

    async fn bucket(&self) -> Result<&Arc<Bucket>> {
        let connect = || async { Bucket::connect(&self.settings.address).await.map(Arc::new) };
        self.bucket.get_or_try_init(connect).await
    }

    /// The folder of a task's staged objects. It has a subfolder for each epoch.
    fn staging_folder(&self, task: u32) -> String {
        format!("_shardgate/{}.{}/{task}", self.settings.cluster, self.settings.pipeline)
    }

    async fn publish_one(&self, token: &Value) -> Result<()> {
        let foreign = |what: &str| {
            Error::fail(format!(
                "output for {what} is committed, and not yet published. Run the pipeline with its \
                 former sink once, or reset its offsets"
            ))
        };
        let Token { url, hidden, object } =
            Token::deserialize(token).map_err(|_| foreign("another sink"))?;
        if url != self.settings.address.url {
            return Err(foreign(&url));
        }
        if self.bucket().await?.publish(&hidden, &object).await? {
            Progress::current().report();
            return Ok(());
        }
        Err(Error::fail(format!(
            "the committed object {url}/{hidden} is gone, and is not at {object} either. Restore it; \
             or, if a reader has moved it, put an empty one there"
        )))
    }
}

#[async_trait]
impl Sink for S3Sink {
    async fn open(&self, id: WriterId) -> Result<Box<dyn Writer>> {
        let (bucket, place) = (self.bucket().await?, self.staging_folder(id.task));
        bucket.check(&place).await?;
        let (settings, place) = (Arc::clone(&self.settings), format!("{place}/{}", id.epoch));
        Ok(Box::new(
            S3Writer::new(settings, Arc::clone(bucket), self.uploads.clone(), id.task, place)
                .await?,
        ))
    }

    fn delivery(&self) -> Delivery {
        Delivery::ExactlyOnce
    }

    fn default_commit_interval(&self) -> Duration {
        self.settings.roll_age
    }

    fn task_memory(&self) -> usize {
        BUFFER_BYTES + UPLOAD_BYTES + self.settings.encoding.record_memory()
    }

    async fn publish(&self, tokens: &[Value]) -> Result<()> {
        let moves: Vec<_> = tokens.iter().map(|token| self.publish_one(token)).collect();
        stream::iter(moves).buffer_unordered(MAX_CONCURRENT_CALLS).try_collect().await
    }

    async fn check(&self, list: &mut Checklist) {
        let Settings { address, spool_folder, .. } = &*self.settings;
        if let Some(folder) = address.folder() {
            shardgate_lines::try_writing(folder, list);
        } else {
            let place = self.staging_folder(0);
            let write = async {
                self.bucket().await?.check(&place).await?;
                self.bucket().await?.check_permissions(&format!("{place}/check")).await
            };
            if list.tried(format!("list, read and write {}", address.url), write.await).is_some() {
                list.warn(
                    "s3:DeleteObject was not tried",
                    "in a versioned bucket, trying it would leave a delete marker",
                );
            }
        }
        shardgate_lines::try_writing(spool_folder, list);
        #[cfg(feature = "parquet")]
        if let crate::encoding::Encoding::Parquet(parquet) = &self.settings.encoding {
            parquet.check(list).await;
        }
    }

    fn needs(&self) -> Vec<Need> {
        let needs = self.settings.address.needs();
        #[cfg(feature = "parquet")]
        if let crate::encoding::Encoding::Parquet(parquet) = &self.settings.encoding {
            return needs.into_iter().chain(parquet.needs()).collect();
        }
        needs
    }

    async fn discard_before(&self, id: WriterId) -> Result<()> {
        self.bucket().await?.discard(&self.staging_folder(id.task), id.epoch).await
    }
}
