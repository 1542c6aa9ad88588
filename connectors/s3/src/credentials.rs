//! Supplies credentials from the AWS provider chain to `object_store`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use shardgate_api::async_trait;
use tokio::sync::Mutex;

/// Credentials are refreshed this long before they expire, and at least this often.
const MARGIN: Duration = Duration::from_mins(5);

#[derive(Debug)]
pub(crate) struct Chain {
    provider: SharedCredentialsProvider,
    cached: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

impl Chain {
    pub(crate) fn new(provider: SharedCredentialsProvider) -> Self {
        Self { provider, cached: Mutex::default() }
    }
}

#[async_trait]
impl CredentialProvider for Chain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (mut cached, now) = (self.cached.lock().await, SystemTime::now());
        if let Some((credential, _)) = cached.as_ref().filter(|(_, until)| now < *until) {
            return Ok(Arc::clone(credential));
        }
        let fresh = self.provider.provide_credentials().await.map_err(|error| {
            object_store::Error::Generic {
                store: "S3",
                source: shardgate_aws::explain(&error).into(),
            }
        })?;
        let until = fresh.expiry().map_or(now + MARGIN, |expiry| expiry - MARGIN);
        let credential = Arc::new(AwsCredential {
            key_id: fresh.access_key_id().into(),
            secret_key: fresh.secret_access_key().into(),
            token: fresh.session_token().map(Into::into),
        });
        Ok(Arc::clone(&cached.insert((credential, until)).0))
    }
}
