//! The storage operations on a bucket or a local folder. Names are relative to the sink's URL.

use std::io;
use std::path::PathBuf;

use futures_util::TryStreamExt;
use object_store::aws::AmazonS3;
use object_store::local::LocalFileSystem;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use shardgate_api::{Error, Progress, Result};
use shardgate_objects::{Action, S3Client};

use crate::address::{Address, Kind};

/// The suffix of the marker object that records a multipart upload and its id. Unfinished uploads
/// do not appear in a listing, and S3 would bill for them forever.
const UPLOAD_SUFFIX: &str = ".upload";

pub(crate) struct Bucket {
    url: String,
    prefix: String,
    backend: Backend,
}

enum Backend {
    S3(S3Client),
    Local(LocalFileSystem, PathBuf),
}

/// A multipart upload in progress.
pub(crate) enum Upload<'a> {
    S3 { store: &'a AmazonS3, path: Path, id: String, parts: Vec<PartId> },
    Local(Box<dyn MultipartUpload>),
}

impl Bucket {
    pub(crate) async fn connect(address: &Address) -> Result<Self> {
        let (prefix, backend) = match &address.kind {
            Kind::S3 { bucket, prefix, client } => {
                (prefix.clone(), Backend::S3(S3Client::connect(bucket, client, None).await?))
            }
            Kind::Local(folder) => {
                let failed = |error: &dyn std::error::Error| {
                    Error::retry(format!("cannot use {}: {error}", address.url))
                };
                std::fs::create_dir_all(folder).map_err(|error| failed(&error))?;
                let store =
                    LocalFileSystem::new_with_prefix(folder).map_err(|error| failed(&error))?;
                (String::new(), Backend::Local(store.with_fsync(true), folder.clone()))
            }
        };
        Ok(Self { url: address.url.clone(), prefix, backend })
    }

    fn store(&self) -> &dyn ObjectStore {
        match &self.backend {
            Backend::S3(client) => &client.store,
            Backend::Local(store, _) => store,
        }
    }

    fn path(&self, name: &str) -> Result<Path> {
        Path::parse(format!("{}{name}", self.prefix)).map_err(Error::fail)
    }

    fn failed(&self, action: Action, error: &object_store::Error) -> Error {
        let cause = match &self.backend {
            Backend::S3(client) => client.describe(action, error),
            Backend::Local(..) => shardgate_aws::explain(error),
        };
        Error::retry(format!("cannot {} {}: {cause}", action.verb(), self.url))
    }

    /// Fails unless the bucket or folder exists and can be listed.
    pub(crate) async fn check(&self, folder: &str) -> Result<()> {
        let listed = self.store().list_with_delimiter(Some(&self.path(folder)?)).await;
        listed.map(drop).map_err(|error| self.failed(Action::List, &error))
    }

    /// Tests the permissions on `name`, which must not exist, without creating an object.
    ///
    /// Starting an upload tests the bucket's policy and `kms:GenerateDataKey`. Sending one part
    /// tests the checksum and `kms:Decrypt`.
    pub(crate) async fn check_permissions(&self, name: &str) -> Result<()> {
        let (Backend::S3(client), path) = (&self.backend, self.path(name)?) else { return Ok(()) };
        self.found(Action::Read, client.store.head(&path).await)?;
        let failed = |error| self.failed(Action::Write, &error);
        let id = client.store.create_multipart(&path).await.map_err(failed)?;
        let written = client.store.put_part(&path, &id, 0, "check".into()).await;
        let aborted = client.abort_upload(&path, &id).await;
        written.map_err(failed)?;
        aborted.map_err(|error| self.failed(Action::Abort, &error))
    }

    pub(crate) async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let put = self.store().put(&self.path(name)?, bytes.into()).await;
        put.map(drop).map_err(|error| self.failed(Action::Write, &error))
    }

    pub(crate) async fn begin(&self, name: &str) -> Result<Upload<'_>> {
        let (path, failed) = (self.path(name)?, |error| self.failed(Action::Write, &error));
        match &self.backend {
            Backend::S3(S3Client { store, .. }) => {
                let id = store.create_multipart(&path).await.map_err(failed)?;
                self.put(&format!("{name}{UPLOAD_SUFFIX}"), id.clone().into_bytes()).await?;
                Ok(Upload::S3 { store, path, id, parts: Vec::new() })
            }
            Backend::Local(store, _) => {
                store.put_multipart(&path).await.map(Upload::Local).map_err(failed)
            }
        }
    }

    pub(crate) async fn put_part(&self, upload: &mut Upload<'_>, part: Vec<u8>) -> Result<()> {
        let put = match upload {
            Upload::S3 { store, path, id, parts } => store
                .put_part(path, id, parts.len(), part.into())
                .await
                .map(|part| parts.push(part)),
            Upload::Local(upload) => upload.put_part(part.into()).await,
        };
        put.map_err(|error| self.failed(Action::Write, &error))
    }

    pub(crate) async fn finish(&self, name: &str, upload: Upload<'_>) -> Result<()> {
        let failed = |error| self.failed(Action::Write, &error);
        match upload {
            Upload::S3 { store, path, id, parts } => {
                store.complete_multipart(&path, &id, parts).await.map_err(failed)?;
                self.delete(&self.path(&format!("{name}{UPLOAD_SUFFIX}"))?).await
            }
            Upload::Local(mut upload) => upload.complete().await.map(drop).map_err(failed),
        }
    }

    /// Moves an object, unless it was already moved. Returns false if neither `from` nor `to`
    /// exists.
    pub(crate) async fn publish(&self, from: &str, to: &str) -> Result<bool> {
        let (from, to) = (self.path(from)?, self.path(to)?);
        let is_published = async || self.found(Action::Read, self.store().head(&to).await);
        // Copying again would create a second object version and a second event notification.
        if is_published().await? {
            return self.delete(&from).await.map(|()| true);
        }
        Ok(self.found(Action::Publish, self.store().rename(&from, &to).await)?
            || is_published().await?)
    }

    fn found<T>(&self, action: Action, result: object_store::Result<T>) -> Result<bool> {
        match result {
            Ok(_) => Ok(true),
            Err(error @ object_store::Error::NotFound { .. })
                if !error.to_string().contains("<Code>NoSuchBucket<") =>
            {
                Ok(false)
            }
            Err(error) => Err(self.failed(action, &error)),
        }
    }

    async fn delete(&self, path: &Path) -> Result<()> {
        self.found(Action::Delete, self.store().delete(path).await).map(drop)
    }

    /// Deletes the subfolders of `folder` whose names are numbers below `bound`.
    pub(crate) async fn discard(&self, folder: &str, bound: u64) -> Result<()> {
        let (path, failed) = (self.path(folder)?, |error| self.failed(Action::List, &error));
        let subfolders =
            self.store().list_with_delimiter(Some(&path)).await.map_err(failed)?.common_prefixes;
        let number = |subfolder: &Path| subfolder.filename()?.parse::<u64>().ok();
        for subfolder in
            subfolders.iter().filter(|each| number(each).is_some_and(|number| number < bound))
        {
            match &self.backend {
                // Remove the folder directly, because the local store's listings omit half-written
                // files.
                Backend::Local(_, root) => remove(root.join(subfolder.as_ref())).await?,
                Backend::S3(client) => {
                    let objects: Vec<_> =
                        client.store.list(Some(subfolder)).try_collect().await.map_err(failed)?;
                    for object in objects {
                        self.abort(client, &object.location).await?;
                        self.delete(&object.location).await?;
                        Progress::current().report();
                    }
                }
            }
        }
        Ok(())
    }

    /// Aborts the upload that `marker` records. Does nothing if the object is not an upload marker.
    async fn abort(&self, client: &S3Client, marker: &Path) -> Result<()> {
        let Some(name) = marker.as_ref().strip_suffix(UPLOAD_SUFFIX) else { return Ok(()) };
        let abort = async {
            let id = client.store.get(marker).await?.bytes().await?;
            let id = String::from_utf8_lossy(&id).into_owned();
            client.abort_upload(&Path::parse(name)?, &id).await
        };
        self.found(Action::Abort, abort.await).map(drop)
    }
}

async fn remove(folder: PathBuf) -> Result<()> {
    let remove = move || match std::fs::remove_dir_all(&folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Error::retry(format!("cannot delete {}: {error}", folder.display())))
        }
        _ => Ok(()),
    };
    tokio::task::spawn_blocking(remove).await.map_err(Error::retry)?
}
