//! Builds the S3 client.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ClientOptions, MultipartId, RetryConfig};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::{Error, Result};
use shardgate_aws::Access;

use crate::credentials::Chain;
use crate::encryption::Encryption;
use crate::endpoint::bucket_url;

/// The sink's keys that apply to a bucket, and not to a local folder.
pub(crate) struct ClientSettings {
    pub access: Access,
    pub encryption: Option<Encryption>,
    pub checksum: Option<Checksum>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Checksum {
    /// SHA-256, which the request signature needs anyway.
    #[default]
    Sha256,
    /// No checksum, for an S3-compatible server that refuses the header.
    None,
}

impl ClientSettings {
    pub(crate) fn is_default(&self) -> bool {
        self.access == Access::default() && self.encryption.is_none() && self.checksum.is_none()
    }
}

pub(crate) struct Client {
    pub store: AmazonS3,
    /// The URL that requests for the bucket are sent to.
    pub url: String,
    /// The client for aborting uploads. `object_store` sends the encryption headers with an abort
    /// too, but S3 accepts them only on requests that create an object.
    store_without_encryption: AmazonS3,
}

impl Client {
    pub(crate) async fn connect(bucket: &str, settings: &ClientSettings) -> Result<Self> {
        let aws = settings.access.load().await?;
        let provider = aws
            .credentials_provider()
            .ok_or_else(|| Error::retry("there are no AWS credentials"))?;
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
            .with_credentials(Arc::new(Chain::new(provider)))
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

    pub(crate) async fn abort_upload(
        &self,
        path: &Path,
        id: &MultipartId,
    ) -> object_store::Result<()> {
        self.store_without_encryption.abort_multipart(path, id).await
    }
}
