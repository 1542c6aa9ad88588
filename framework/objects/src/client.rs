//! Builds the S3 client.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredential, AwsCredentialProvider};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ClientOptions, MultipartId, RetryConfig, StaticCredentialProvider};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Need, Result};
use shardgate_aws::{Access, Signer, allow, partition};

use crate::credentials::Chain;
use crate::encryption::Encryption;
use crate::endpoint::bucket_url;
use crate::failure::{Action, describe};

/// The config keys that apply to a bucket.
#[derive(Clone, Default)]
pub struct S3Settings {
    /// `region`, `endpoint` and `assume_role`.
    pub access: Access,
    /// `encryption`.
    pub encryption: Option<Encryption>,
    /// `checksum`.
    pub checksum: Option<Checksum>,
}

/// The checksum that is sent with each write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Checksum {
    /// SHA-256, which the request signature needs anyway.
    #[default]
    Sha256,
    /// No checksum, for an S3-compatible server that refuses the header.
    None,
}

impl S3Settings {
    /// Whether no key is set.
    pub fn is_default(&self) -> bool {
        self.access == Access::default() && self.encryption.is_none() && self.checksum.is_none()
    }

    /// Validates the keys without any network call. The error names the invalid key.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.access.check()?;
        let encryption = self.encryption.as_ref().map_or(Ok(()), Encryption::check);
        encryption.map_err(|error| error.under("encryption"))
    }

    /// The permissions to list `bucket`, and to read, write and delete the objects below `prefix`.
    pub fn needs(&self, bucket: &str, prefix: &str) -> Vec<Need> {
        let access = &self.access;
        let arn = format!(
            "arn:{}:s3:::{bucket}",
            partition(access.region.as_deref().unwrap_or_default())
        );
        let objects = format!("{arn}/{}*", prefix.trim_start_matches('/'));
        let on_objects =
            vec!["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"];
        let mut needs = allow(access.role(), [(vec!["s3:ListBucket"], arn), (on_objects, objects)]);
        needs.extend(self.encryption.iter().flat_map(|encryption| encryption.needs(access)));
        needs
    }
}

/// A client for one bucket.
pub struct S3Client {
    /// The bucket's objects.
    pub store: AmazonS3,
    /// The URL that requests for the bucket are sent to.
    url: String,
    /// The client for aborting uploads. `object_store` sends the encryption headers with an abort
    /// too, but S3 accepts them only on requests that create an object.
    store_without_encryption: AmazonS3,
}

impl S3Client {
    /// Uses `credentials` if they are given, and otherwise the AWS provider chain.
    pub async fn connect(
        bucket: &str,
        settings: &S3Settings,
        credentials: Option<AwsCredential>,
    ) -> Result<Self> {
        let aws = settings.access.load().await?;
        let credentials: AwsCredentialProvider = match credentials {
            Some(fixed) => Arc::new(StaticCredentialProvider::new(fixed)),
            None => Arc::new(Chain(Signer::new(&aws)?)),
        };
        let url = bucket_url(bucket, settings.access.endpoint.as_deref(), &aws).await?;
        let options = ClientOptions::new()
            .with_timeout(Duration::from_mins(2))
            .with_allow_http(url.starts_with("http://"));
        let retries = RetryConfig {
            max_retries: 5,
            retry_timeout: Duration::from_secs(30),
            ..RetryConfig::default()
        };
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(aws.region().map(ToString::to_string).unwrap_or_default())
            .with_endpoint(&url)
            // This only keeps `object_store` from appending the bucket, which the URL already has.
            .with_virtual_hosted_style_request(true)
            .with_credentials(credentials)
            .with_client_options(options)
            .with_disable_bulk_delete(true)
            .with_retry(retries);
        if settings.checksum.unwrap_or_default() == Checksum::Sha256 {
            builder = builder.with_checksum_algorithm(object_store::aws::Checksum::SHA256);
        }
        let build = |builder: AmazonS3Builder| {
            builder
                .build()
                .map_err(|error| Error::retry(format!("cannot make an S3 client: {error}")))
        };
        let store_without_encryption = build(builder.clone())?;
        let store = match &settings.encryption {
            Some(encryption) => build(encryption.apply(builder)?)?,
            None => store_without_encryption.clone(),
        };
        Ok(Self { store, url, store_without_encryption })
    }

    /// Describes the cause of a failed call in one line, with advice if there is any.
    pub(crate) fn describe(&self, action: Action, error: &object_store::Error) -> String {
        describe(action, error, &self.url)
    }

    /// Aborts a multipart upload.
    pub async fn abort_upload(&self, path: &Path, id: &MultipartId) -> object_store::Result<()> {
        self.store_without_encryption.abort_multipart(path, id).await
    }
}
