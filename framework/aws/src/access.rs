//! The keys that all AWS connectors share.

use aws_config::SdkConfig;
use shardgate_api::Result;
use shardgate_api::config::ConfigError;

use crate::endpoint::is_url;
use crate::{AssumeRole, load};

/// The keys by which a connector reaches a service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// Default: the chain's.
    pub region: Option<String>,
    /// A URL to call in place of AWS.
    pub endpoint: Option<String>,
    /// A role to act as.
    pub assume_role: Option<AssumeRole>,
}

impl Access {
    /// Refuses what cannot work.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.region.as_deref().map(check_region).transpose()?;
        self.assume_role.as_ref().map(AssumeRole::check).transpose()?;
        if self.endpoint.as_deref().is_some_and(|endpoint| !is_url(endpoint)) {
            let expected = "expected a URL such as `http://127.0.0.1:4567`, without a password";
            return Err(ConfigError::new(expected).under("endpoint"));
        }
        Ok(())
    }

    /// The role's ARN, or nothing for the worker's own.
    pub fn role(&self) -> &str {
        self.assume_role.as_ref().map_or("", AssumeRole::arn)
    }

    /// Loads the AWS chain, as [`load`] does.
    pub async fn load(&self) -> Result<SdkConfig> {
        load(self.region.as_deref(), self.endpoint.as_deref(), self.assume_role.as_ref()).await
    }
}

/// Refuses what cannot be a region's name.
pub fn check_region(region: &str) -> Result<(), ConfigError> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || c == '-';
    if (1..=63).contains(&region.len()) && region.chars().all(is_legal) {
        return Ok(());
    }
    Err(ConfigError::new("expected a region such as `us-east-1`").under("region"))
}
