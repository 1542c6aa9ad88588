//! What is the same for a bucket and a local folder: describing failures, and uploading files.

use std::io::Read;

use object_store::local::LocalFileSystem;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{MultipartId, MultipartUpload, ObjectStore, ObjectStoreExt};
use shardgate_api::{Error, Progress, Result};

use crate::{Action, PART_BYTES, Parts, S3Client};

/// A bucket or a local folder.
#[derive(Clone, Copy)]
pub struct Store<'a> {
    backend: Backend<'a>,
    url: &'a str,
}

#[derive(Clone, Copy)]
enum Backend<'a> {
    S3(&'a S3Client),
    Local(&'a LocalFileSystem),
}

/// A multipart upload in progress.
enum Upload<'a> {
    S3 { client: &'a S3Client, id: MultipartId, parts: Vec<PartId> },
    Local(Box<dyn MultipartUpload>),
}

impl<'a> Store<'a> {
    /// The bucket of `client`. Errors call it `url`.
    pub fn s3(client: &'a S3Client, url: &'a str) -> Self {
        Self { backend: Backend::S3(client), url }
    }

    /// A local folder. Errors call it `url`.
    pub fn local(folder: &'a LocalFileSystem, url: &'a str) -> Self {
        Self { backend: Backend::Local(folder), url }
    }

    /// The objects or files.
    pub fn objects(self) -> &'a dyn ObjectStore {
        match self.backend {
            Backend::S3(client) => &client.store,
            Backend::Local(folder) => folder,
        }
    }

    /// Describes a failed call in one line, with the permission or the key to change.
    pub fn failed(self, action: Action, error: &object_store::Error) -> Error {
        let cause = match self.backend {
            Backend::S3(client) => client.describe(action, error),
            Backend::Local(_) => shardgate_aws::explain(error),
        };
        Error::retry(format!("cannot {} {}: {cause}", action.verb(), self.url))
    }

    /// Returns `None` if the call has found no such object. A missing bucket is an error.
    pub fn found<T>(self, action: Action, result: object_store::Result<T>) -> Result<Option<T>> {
        match result {
            Err(error @ object_store::Error::NotFound { .. })
                if !error.to_string().contains("<Code>NoSuchBucket<") =>
            {
                Ok(None)
            }
            other => other.map(Some).map_err(|error| self.failed(action, &error)),
        }
    }

    /// Writes an object in one request.
    pub async fn put(self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        let put = self.objects().put(path, bytes.into()).await;
        Progress::current().report();
        put.map(drop).map_err(|error| self.failed(Action::Write, &error))
    }

    /// Deletes an object, if it exists.
    pub async fn delete(self, path: &Path) -> Result<()> {
        let deleted = self.objects().delete(path).await;
        Progress::current().report();
        self.found(Action::Delete, deleted).map(drop)
    }

    /// Writes a file of any size. Returns that size, and the reader that has produced the file.
    ///
    /// S3 bills for an unfinished multipart upload, and no listing of objects shows it. With a `marker`,
    /// the upload's id is stored there until it is finished, so that a later run can abort it. Without one,
    /// a failed upload is aborted at once.
    pub async fn upload<R: Read + Send + 'static>(
        self,
        path: &Path,
        parts: Parts<R>,
        marker: Option<&Path>,
    ) -> Result<(u64, R)> {
        let (mut part, mut parts) = parts.next().await?;
        let mut size = part.len() as u64;
        if size < PART_BYTES {
            return self.put(path, part).await.map(|()| (size, parts.packed));
        }
        let failed = |error| self.failed(Action::Write, &error);
        let mut upload = Upload::begin(self.backend, path).await.map_err(failed)?;
        let marker = marker.zip(upload.id().cloned());
        if let Some((marker, id)) = &marker {
            self.put(marker, id.clone().into_bytes()).await?;
        }
        let send = async {
            while !part.is_empty() {
                upload.put_part(path, part).await.map_err(failed)?;
                Progress::current().report();
                (part, parts) = parts.next().await?;
                size += part.len() as u64;
            }
            upload.complete(path).await.map_err(failed)?;
            Ok((size, parts.packed))
        };
        let sent = send.await;
        match marker {
            Some((marker, _)) if sent.is_ok() => self.delete(marker).await?,
            None if sent.is_err() => drop(upload.abort(path).await),
            _ => {}
        }
        sent
    }
}

impl<'a> Upload<'a> {
    async fn begin(backend: Backend<'a>, path: &Path) -> object_store::Result<Self> {
        Ok(match backend {
            Backend::S3(client) => {
                let id = client.store.create_multipart(path).await?;
                Self::S3 { client, id, parts: Vec::new() }
            }
            Backend::Local(folder) => Self::Local(folder.put_multipart(path).await?),
        })
    }

    fn id(&self) -> Option<&MultipartId> {
        match self {
            Self::S3 { id, .. } => Some(id),
            Self::Local(_) => None,
        }
    }

    async fn put_part(&mut self, path: &Path, part: Vec<u8>) -> object_store::Result<()> {
        match self {
            Self::S3 { client, id, parts } => {
                parts.push(client.store.put_part(path, id, parts.len(), part.into()).await?);
                Ok(())
            }
            Self::Local(upload) => upload.put_part(part.into()).await,
        }
    }

    async fn complete(&mut self, path: &Path) -> object_store::Result<()> {
        match self {
            Self::S3 { client, id, parts } => {
                client.store.complete_multipart(path, id, std::mem::take(parts)).await.map(drop)
            }
            Self::Local(upload) => upload.complete().await.map(drop),
        }
    }

    async fn abort(self, path: &Path) -> object_store::Result<()> {
        match self {
            Self::S3 { client, id, .. } => client.abort_upload(path, &id).await,
            Self::Local(mut upload) => upload.abort().await,
        }
    }
}
