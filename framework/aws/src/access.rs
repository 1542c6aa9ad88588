//! The configuration keys that all AWS connectors share.

use aws_config::SdkConfig;
use shardgate_api::Result;
use shardgate_api::config::ConfigError;

use crate::endpoint::is_url;
use crate::{AssumeRole, load};

/// How a connector reaches an AWS service: its `region`, `endpoint` and `assume_role` keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// The AWS region. If `None`, the SDK's default provider chain decides.
    pub region: Option<String>,
    /// A URL to call instead of the AWS endpoint. The connector must set it on its own client.
    pub endpoint: Option<String>,
    /// An IAM role to assume. If `None`, the worker's own credentials are used.
    pub assume_role: Option<AssumeRole>,
}

impl Access {
    /// Validates the three keys without any network call. The error names the invalid key.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.region.as_deref().map(check_region).transpose()?;
        self.assume_role.as_ref().map(AssumeRole::check).transpose()?;
        if self.endpoint.as_deref().is_some_and(|endpoint| !is_url(endpoint)) {
            let expected = "expected a URL such as `http://127.0.0.1:4567`, without a password";
            return Err(ConfigError::new(expected).under("endpoint"));
        }
        Ok(())
    }

    /// The role's ARN, or an empty string if no role is set. [`allow`](crate::allow) takes this
    /// value.
    pub fn role(&self) -> &str {
        self.assume_role.as_ref().map_or("", AssumeRole::arn)
    }

    /// Calls [`load`] with these settings.
    pub async fn load(&self) -> Result<SdkConfig> {
        load(self.region.as_deref(), self.endpoint.as_deref(), self.assume_role.as_ref()).await
    }
}

/// Checks that `region` has the syntax of a region's name. The error names the key `region`.
pub fn check_region(region: &str) -> Result<(), ConfigError> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || c == '-';
    if (1..=63).contains(&region.len()) && region.chars().all(is_legal) {
        return Ok(());
    }
    Err(ConfigError::new("expected a region such as `us-east-1`").under("region"))
}
