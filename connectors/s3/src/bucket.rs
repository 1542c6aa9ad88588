//! A bucket's prefix or a local folder, and the calls on it. Names are relative to it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::local::LocalFileSystem;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{ClientOptions, MultipartUpload, ObjectStore, ObjectStoreExt, RetryConfig};
use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Error, Need, NeedKind, Result};
use shardgate_aws::{Access, allow, partition};

use crate::credentials::Chain;
use crate::layout::check_part;

const LONGEST_PREFIX: usize = 300;

/// Beside an object that is uploaded in parts lies one with this suffix and the upload's id. A
/// listing shows no unfinished uploads, and S3 would bill for them for ever.
const UPLOAD_SUFFIX: &str = ".upload";

pub(crate) struct Address {
    /// Without a last `/`.
    pub url: String,
    kind: Kind,
}

enum Kind {
    S3 { bucket: String, prefix: String, access: Box<Access> },
    Local(PathBuf),
}

impl Address {
    pub(crate) fn new(url: &str, access: Access, context: &Context) -> Result<Self, ConfigError> {
        access.check()?;
        let url = url.trim().trim_end_matches('/');
        let kind = Self::kind(url, access, context).map_err(|error| error.under("url"))?;
        Ok(Self { url: url.to_owned(), kind })
    }

    /// The folder, if it is no bucket.
    pub(crate) fn folder(&self) -> Option<&std::path::Path> {
        match &self.kind {
            Kind::Local(folder) => Some(folder),
            Kind::S3 { .. } => None,
        }
    }

    pub(crate) fn needs(&self) -> Vec<Need> {
        let Kind::S3 { bucket, prefix, access } = &self.kind else {
            return vec![Need::new(
                NeedKind::Other,
                format!("the folder {}", self.url),
                &["read", "write"],
            )];
        };
        let arn = format!(
            "arn:{}:s3:::{bucket}",
            partition(access.region.as_deref().unwrap_or_default())
        );
        let objects = format!("{arn}/{}*", prefix.trim_start_matches('/'));
        let on_objects =
            vec!["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"];
        allow(access.role(), [(vec!["s3:ListBucket"], arn), (on_objects, objects)])
    }

    fn kind(url: &str, access: Access, context: &Context) -> Result<Kind, ConfigError> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let is_bucket = (3..=255).contains(&bucket.len()) && bucket.chars().all(is_legal);
        match &*scheme.to_lowercase() {
            "file" if access != Access::default() => Err(ConfigError::new(
                "a local folder takes no `region`, `endpoint` or `assume_role`",
            )),
            "file" if rest.starts_with(['/', '.']) => context.path(rest).map(Kind::Local),
            "s3" | "s3a" if prefix.len() > LONGEST_PREFIX => {
                Err(ConfigError::new(format!("the prefix may have up to {LONGEST_PREFIX} bytes")))
            }
            "s3" | "s3a" if is_bucket => {
                prefix.split_terminator('/').try_for_each(check_part)?;
                Ok(Kind::S3 {
                    bucket: bucket.into(),
                    prefix: format!("{prefix}/"),
                    access: Box::new(access),
                })
            }
            _ => Err(ConfigError::new(
                "expected `s3://BUCKET/PREFIX`, `file:///FOLDER` or `file://./FOLDER`",
            )),
        }
    }
}

pub(crate) struct Bucket {
    url: String,
    prefix: String,
    backend: Backend,
}

enum Backend {
    S3(AmazonS3),
    Local(LocalFileSystem, PathBuf),
}

/// An object on its way in parts.
pub(crate) enum Upload<'a> {
    S3 { store: &'a AmazonS3, path: Path, id: String, parts: Vec<PartId> },
    Local(Box<dyn MultipartUpload>),
}

impl Bucket {
    pub(crate) async fn connect(address: &Address) -> Result<Self> {
        let (prefix, backend) = match &address.kind {
            Kind::S3 { bucket, prefix, access } => {
                (prefix.clone(), Backend::S3(client(bucket, access).await?))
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
            Backend::S3(store) => store,
            Backend::Local(store, _) => store,
        }
    }

    fn path(&self, name: &str) -> Result<Path> {
        Path::parse(format!("{}{name}", self.prefix)).map_err(Error::fail)
    }

    /// An answer's body can quote the request with its session token, so only its gist is kept.
    fn failed(&self, action: &str, error: &object_store::Error) -> Error {
        let text = error.to_string();
        let field = |name| text.split_once(&format!("<{name}>"))?.1.split(['<', '\n']).next();
        let cause = match (field("Code"), field("Message")) {
            (Some("NoSuchBucket"), _) => "the bucket does not exist".into(),
            (Some(code), message) => format!("{code}: {}", message.unwrap_or_default()),
            _ => shardgate_aws::explain(error),
        };
        Error::retry(format!("cannot {action} {}: {cause}", self.url))
    }

    /// Fails unless the place exists and may be listed.
    pub(crate) async fn check(&self, folder: &str) -> Result<()> {
        let listed = self.store().list_with_delimiter(Some(&self.path(folder)?)).await;
        listed.map(drop).map_err(|error| self.failed("list", &error))
    }

    /// Tries each right on `name`, which must not exist, and makes no object.
    pub(crate) async fn try_rights(&self, name: &str) -> Result<()> {
        let (Backend::S3(store), path) = (&self.backend, self.path(name)?) else { return Ok(()) };
        self.found("read", store.head(&path).await)?;
        let id =
            store.create_multipart(&path).await.map_err(|error| self.failed("write to", &error))?;
        store
            .abort_multipart(&path, &id)
            .await
            .map_err(|error| self.failed("abort an upload in", &error))
    }

    pub(crate) async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let put = self.store().put(&self.path(name)?, bytes.into()).await;
        put.map(drop).map_err(|error| self.failed("write to", &error))
    }

    pub(crate) async fn begin(&self, name: &str) -> Result<Upload<'_>> {
        let (path, failed) = (self.path(name)?, |error| self.failed("write to", &error));
        match &self.backend {
            Backend::S3(store) => {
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
        put.map_err(|error| self.failed("write to", &error))
    }

    pub(crate) async fn finish(&self, name: &str, upload: Upload<'_>) -> Result<()> {
        let failed = |error| self.failed("write to", &error);
        match upload {
            Upload::S3 { store, path, id, parts } => {
                store.complete_multipart(&path, &id, parts).await.map_err(failed)?;
                self.delete(&self.path(&format!("{name}{UPLOAD_SUFFIX}"))?).await
            }
            Upload::Local(mut upload) => upload.complete().await.map(drop).map_err(failed),
        }
    }

    /// Moves an object, unless that was done. Returns false if it is in neither place.
    pub(crate) async fn publish(&self, from: &str, to: &str) -> Result<bool> {
        let (from, to) = (self.path(from)?, self.path(to)?);
        let is_published = async || self.found("read", self.store().head(&to).await);
        // A second copy would be a second version, and a second notification.
        if is_published().await? {
            return self.delete(&from).await.map(|()| true);
        }
        Ok(self.found("publish in", self.store().rename(&from, &to).await)?
            || is_published().await?)
    }

    fn found<T>(&self, action: &str, result: object_store::Result<T>) -> Result<bool> {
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
        self.found("delete in", self.store().delete(path).await).map(drop)
    }

    /// Deletes those subfolders of `folder` whose names are numbers below `bound`.
    pub(crate) async fn discard(&self, folder: &str, bound: u64) -> Result<()> {
        let (path, failed) = (self.path(folder)?, |error| self.failed("list", &error));
        let subfolders =
            self.store().list_with_delimiter(Some(&path)).await.map_err(failed)?.common_prefixes;
        let number = |subfolder: &Path| subfolder.filename()?.parse::<u64>().ok();
        for subfolder in
            subfolders.iter().filter(|each| number(each).is_some_and(|number| number < bound))
        {
            match &self.backend {
                // Its listings leave out files that are half written.
                Backend::Local(_, root) => remove(root.join(subfolder.as_ref())).await?,
                Backend::S3(store) => {
                    let objects: Vec<_> =
                        store.list(Some(subfolder)).try_collect().await.map_err(failed)?;
                    for object in objects {
                        self.abort(store, &object.location).await?;
                        self.delete(&object.location).await?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Aborts the upload that `marker` stands for, if it is one.
    async fn abort(&self, store: &AmazonS3, marker: &Path) -> Result<()> {
        let Some(name) = marker.as_ref().strip_suffix(UPLOAD_SUFFIX) else { return Ok(()) };
        let abort = async {
            let id = String::from_utf8_lossy(&store.get(marker).await?.bytes().await?).into_owned();
            store.abort_multipart(&Path::parse(name)?, &id).await
        };
        self.found("abort an upload in", abort.await).map(drop)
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

async fn client(bucket: &str, access: &Access) -> Result<AmazonS3> {
    let aws = access.load().await?;
    let provider =
        aws.credentials_provider().ok_or_else(|| Error::retry("there are no AWS credentials"))?;
    let endpoint = access.endpoint.as_deref().or(aws.endpoint_url());
    let options = ClientOptions::new()
        .with_timeout(Duration::from_mins(2))
        .with_allow_http(endpoint.is_some());
    let retries = RetryConfig {
        max_retries: 5,
        retry_timeout: Duration::from_secs(30),
        ..RetryConfig::default()
    };
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_region(aws.region().map(ToString::to_string).unwrap_or_default())
        .with_credentials(Arc::new(Chain::new(provider)))
        .with_client_options(options)
        .with_disable_bulk_delete(true)
        .with_retry(retries);
    if let Some(endpoint) = endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    builder.build().map_err(|error| Error::retry(format!("cannot make an S3 client: {error}")))
}
