//! Supplies credentials from the AWS provider chain to `object_store`.

use std::sync::Arc;

use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use shardgate_api::async_trait;
use shardgate_aws::Signer;

#[derive(Debug)]
pub(crate) struct Chain(pub Signer);

#[async_trait]
impl CredentialProvider for Chain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failed = |error: shardgate_api::Error| object_store::Error::Generic {
            store: "S3",
            source: error.into(),
        };
        let current = self.0.credentials().await.map_err(failed)?;
        Ok(Arc::new(AwsCredential {
            key_id: current.access_key_id().into(),
            secret_key: current.secret_access_key().into(),
            token: current.session_token().map(Into::into),
        }))
    }
}
