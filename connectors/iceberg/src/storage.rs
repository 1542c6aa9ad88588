//! Reads and writes a table's files, in S3 or in a local folder.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use futures_util::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::aws::AwsCredential;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use shardgate_api::{Bytes, Context, Error, Result};
use shardgate_aws::Access;
use shardgate_objects::{Action, Parts, S3Client, S3Settings, Store};
use tokio::sync::Mutex;

use crate::catalog::table::StorageAccess;

/// Each new set of vended credentials needs a client. The cache is emptied at this size.
const MAX_CLIENTS: usize = 32;

/// A bucket, and the values of [`VENDED_KEYS`] for it.
type ClientKey = (String, [Option<String>; 6]);

const VENDED_KEYS: [&str; 6] = [
    "s3.access-key-id",
    "s3.secret-access-key",
    "s3.session-token",
    "s3.endpoint",
    "s3.region",
    "client.region",
];

pub(crate) struct Storage {
    pub s3: S3Settings,
    /// The region and the role with which requests to the catalog are signed.
    of_catalog: Access,
    context: Context,
    clients: Mutex<HashMap<ClientKey, Arc<S3Client>>>,
    local: LocalFileSystem,
}

/// The files of one table.
#[derive(Clone, Copy)]
pub(crate) struct Files<'a> {
    storage: &'a Storage,
    access: &'a StorageAccess,
}

struct Object<'a> {
    url: &'a str,
    path: Path,
    bucket: Option<Arc<S3Client>>,
    local: &'a LocalFileSystem,
}

impl Storage {
    pub(crate) fn new(s3: S3Settings, of_catalog: Option<Access>, context: &Context) -> Self {
        Self {
            s3,
            of_catalog: of_catalog.unwrap_or_default(),
            context: context.clone(),
            clients: Mutex::default(),
            local: LocalFileSystem::new().with_fsync(true),
        }
    }

    pub(crate) fn files<'a>(&'a self, access: &'a StorageAccess) -> Files<'a> {
        Files { storage: self, access }
    }

    async fn client(&self, key: ClientKey) -> Result<Arc<S3Client>> {
        let mut clients = self.clients.lock().await;
        if let Some(client) = clients.get(&key) {
            return Ok(Arc::clone(client));
        }
        let (bucket, [key_id, secret_key, token, endpoint, region, client_region]) = key.clone();
        let own = self.s3.access.clone();
        let vended = key_id.zip(secret_key).filter(|_| own.assume_role.is_none());
        let access = Access {
            region: own.region.or(region).or(client_region).or(self.of_catalog.region.clone()),
            endpoint: own.endpoint.or(endpoint),
            assume_role: own.assume_role.or(self.of_catalog.assume_role.clone()),
        };
        access.check().map_err(|error| {
            Error::retry(format!("the catalog's settings for S3 are invalid: {error}"))
        })?;
        let credentials =
            vended.map(|(key_id, secret_key)| AwsCredential { key_id, secret_key, token });
        let client =
            S3Client::connect(&bucket, &S3Settings { access, ..self.s3.clone() }, credentials)
                .await;
        let client = client.map_err(|error| error.context("see `storage`"))?;
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        Ok(Arc::clone(clients.entry(key).or_insert(client.into())))
    }
}

impl<'a> Files<'a> {
    async fn object(self, url: &'a str) -> Result<Object<'a>> {
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::retry(format!("cannot use the location {url}: {cause}"))
        };
        let (scheme, rest) =
            url.split_once(':').filter(|_| !url.starts_with('/')).unwrap_or(("file", url));
        let (bucket, path) = match (scheme, rest.trim_start_matches('/').split_once('/')) {
            ("s3" | "s3a" | "s3n", Some((bucket, path))) => {
                if !bucket.chars().all(|each| each.is_ascii_alphanumeric() || "._-".contains(each))
                {
                    return Err(unusable(&"its bucket's name is invalid"));
                }
                let vended = self.access.storage_credentials.iter().flatten();
                let vended = vended
                    .filter(|each| url.starts_with(&each.prefix))
                    .max_by_key(|each| each.prefix.len());
                let sources = [vended.map(|each| &each.config), self.access.config.as_ref()];
                let values = VENDED_KEYS.map(|key| {
                    sources.iter().flatten().find_map(|config| config.get(key).cloned())
                });
                (Some(self.storage.client((bucket.into(), values)).await?), path)
            }
            ("file", _) => {
                let path = rest.trim_start_matches('/');
                // The catalog names the path, and a user of the API may have chosen the catalog.
                self.storage.context.path(&format!("/{path}")).map_err(|error| unusable(&error))?;
                (None, path)
            }
            _ => return Err(unusable(&"the sink writes only to `s3://` and `file://`")),
        };
        let path = Path::parse(path).map_err(|error| unusable(&error))?;
        Ok(Object { url, path, bucket, local: &self.storage.local })
    }

    /// Returns `None` if the file does not exist.
    pub(crate) async fn find(self, url: &'a str) -> Result<Option<Bytes>> {
        let object = self.object(url).await?;
        let store = object.store();
        let read = async { store.objects().get(&object.path).await?.bytes().await };
        store.found(Action::Read, read.await)
    }

    pub(crate) async fn read(self, url: &'a str) -> Result<Bytes> {
        self.find(url).await?.ok_or_else(|| Error::retry(format!("the file {url} is missing")))
    }

    pub(crate) async fn exists(self, url: &'a str) -> Result<bool> {
        let object = self.object(url).await?;
        let store = object.store();
        Ok(store.found(Action::Read, store.objects().head(&object.path).await)?.is_some())
    }

    pub(crate) async fn write(self, url: &'a str, bytes: impl Into<Vec<u8>>) -> Result<()> {
        let (bytes, object) = (bytes.into(), self.object(url).await?);
        object.store().put(&object.path, bytes).await
    }

    /// Writes a file of any size. Returns that size, and the reader that has produced the file.
    pub(crate) async fn upload<R: Read + Send + 'static>(
        self,
        url: &'a str,
        parts: Parts<R>,
    ) -> Result<(u64, R)> {
        let object = self.object(url).await?;
        object.store().upload(&object.path, parts, None).await
    }

    pub(crate) async fn delete(self, url: &'a str) -> Result<()> {
        let object = self.object(url).await?;
        object.store().delete(&object.path).await
    }

    /// The names of the files in `folder`.
    pub(crate) async fn list(self, folder: &'a str) -> Result<Vec<String>> {
        let object = self.object(folder).await?;
        let store = object.store();
        let listed: object_store::Result<Vec<_>> =
            store.objects().list(Some(&object.path)).try_collect().await;
        let listed = listed.map_err(|error| store.failed(Action::List, &error))?;
        Ok(listed.iter().filter_map(|each| each.location.filename().map(Into::into)).collect())
    }
}

impl Object<'_> {
    fn store(&self) -> Store<'_> {
        // The file's own name would make an error differ between attempts.
        let folder = self.url.rsplit_once('/').unwrap_or_default().0;
        match &self.bucket {
            Some(client) => Store::s3(client, folder),
            None => Store::local(self.local, folder),
        }
    }
}
