//! The storage operations on a bucket or a local folder. Names are relative to the sink's URL.

use std::io::{self, Read};
use std::path::PathBuf;

use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use shardgate_api::{Error, Result};
use shardgate_objects::{Action, Parts, S3Client, Store};

use crate::address::{Address, Kind};

/// The suffix of the marker object that holds the id of an unfinished upload.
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

    fn store(&self) -> Store<'_> {
        match &self.backend {
            Backend::S3(client) => Store::s3(client, &self.url),
            Backend::Local(folder, _) => Store::local(folder, &self.url),
        }
    }

    fn path(&self, name: &str) -> Result<Path> {
        Path::parse(format!("{}{name}", self.prefix)).map_err(Error::fail)
    }

    /// Fails unless the bucket or folder exists and can be listed.
    pub(crate) async fn check(&self, folder: &str) -> Result<()> {
        let listed = self.store().objects().list_with_delimiter(Some(&self.path(folder)?)).await;
        listed.map(drop).map_err(|error| self.store().failed(Action::List, &error))
    }

    /// Tests the permissions on `name`, which must not exist, without creating an object.
    ///
    /// Starting an upload tests the bucket's policy and `kms:GenerateDataKey`. Sending one part
    /// tests the checksum and `kms:Decrypt`.
    pub(crate) async fn check_permissions(&self, name: &str) -> Result<()> {
        let (Backend::S3(client), path) = (&self.backend, self.path(name)?) else { return Ok(()) };
        self.found(Action::Read, client.store.head(&path).await)?;
        let failed = |error| self.store().failed(Action::Write, &error);
        let id = client.store.create_multipart(&path).await.map_err(failed)?;
        let written = client.store.put_part(&path, &id, 0, "check".into()).await;
        let aborted = client.abort_upload(&path, &id).await;
        written.map_err(failed)?;
        aborted.map_err(|error| self.store().failed(Action::Abort, &error))
    }

    pub(crate) async fn upload(
        &self,
        name: &str,
        parts: Parts<impl Read + Send + 'static>,
    ) -> Result<()> {
        let marker = self.path(&format!("{name}{UPLOAD_SUFFIX}"))?;
        self.store().upload(&self.path(name)?, parts, Some(&marker)).await.map(drop)
    }

    /// Moves an object, unless it was already moved. Returns false if neither `from` nor `to`
    /// exists.
    pub(crate) async fn publish(&self, from: &str, to: &str) -> Result<bool> {
        let (from, to) = (self.path(from)?, self.path(to)?);
        let is_published =
            async || self.found(Action::Read, self.store().objects().head(&to).await);
        // Copying again would create a second object version and a second event notification.
        if is_published().await? {
            return self.store().delete(&from).await.map(|()| true);
        }
        Ok(self.found(Action::Publish, self.store().objects().rename(&from, &to).await)?
            || is_published().await?)
    }

    fn found<T>(&self, action: Action, result: object_store::Result<T>) -> Result<bool> {
        Ok(self.store().found(action, result)?.is_some())
    }

    /// Deletes the subfolders of `folder` whose names are numbers below `bound`.
    pub(crate) async fn discard(&self, folder: &str, bound: u64) -> Result<()> {
        let (path, failed) =
            (self.path(folder)?, |error| self.store().failed(Action::List, &error));
        let subfolders = self
            .store()
            .objects()
            .list_with_delimiter(Some(&path))
            .await
            .map_err(failed)?
            .common_prefixes;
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
                        self.store().delete(&object.location).await?;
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
