//! Caches credentials, and signs HTTP requests with them.

use std::time::{Duration, SystemTime};

use aws_config::SdkConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sigv4::http_request::{
    PayloadChecksumKind, SignableBody, SignableRequest, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use http::{HeaderMap, HeaderValue};
use shardgate_api::{Error, Result};
use tokio::sync::Mutex;

use crate::explain;

/// Credentials are refreshed this long before they expire, and at least this often.
const MARGIN: Duration = Duration::from_mins(5);

/// Signs requests with Signature Version 4, for a client other than the SDK's.
#[derive(Debug)]
pub struct Signer {
    provider: SharedCredentialsProvider,
    region: String,
    cached: Mutex<Option<(Credentials, SystemTime)>>,
}

impl Signer {
    /// A signer with the region and the credentials of `aws`.
    pub fn new(aws: &SdkConfig) -> Result<Self> {
        let provider = aws.credentials_provider();
        Ok(Self {
            provider: provider.ok_or_else(|| Error::retry("there are no AWS credentials"))?,
            region: aws.region().map(ToString::to_string).unwrap_or_default(),
            cached: Mutex::default(),
        })
    }

    /// Returns credentials that are not about to expire.
    pub async fn credentials(&self) -> Result<Credentials> {
        let (mut cached, now) = (self.cached.lock().await, SystemTime::now());
        if let Some((credentials, _)) = cached.as_ref().filter(|(_, until)| now < *until) {
            return Ok(credentials.clone());
        }
        let fresh = self.provider.provide_credentials().await;
        let fresh = fresh.map_err(|error| Error::retry(explain(&error)))?;
        let until = fresh.expiry().map_or(now + MARGIN, |expiry| expiry - MARGIN);
        Ok(cached.insert((fresh, until)).0.clone())
    }

    /// Adds the signature of a request to its `headers`. `service` is a name such as `glue`.
    pub async fn sign(
        &self,
        service: &str,
        method: &str,
        url: &str,
        headers: &mut HeaderMap,
        body: &[u8],
    ) -> Result<()> {
        let identity = self.credentials().await?.into();
        let signed =
            headers.iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let request = SignableRequest::new(method, url, signed, SignableBody::Bytes(body));
        let mut settings = SigningSettings::default();
        // OpenSearch Serverless requires this header, and other services accept it.
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name(service)
            .time(SystemTime::now())
            .settings(settings)
            .build()
            .map_err(Error::fail)?;
        let output = sign(request.map_err(Error::fail)?, &params.into()).map_err(Error::fail)?;
        for header in output.into_parts().0.into_parts().0 {
            let mut value = HeaderValue::from_str(header.value()).map_err(Error::fail)?;
            value.set_sensitive(true);
            headers.insert(header.name(), value);
        }
        Ok(())
    }
}
