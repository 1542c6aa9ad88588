//! Who we are to AWS: a region, and the credential chain or a role assumed with it.

mod explain;
mod policy;

use std::error::Error as _;

use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret};
use shardgate_api::{Error, Result};

pub use crate::explain::explain;
pub use crate::policy::{allow, partition};

/// A role to act as. It is assumed again before its credentials expire.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AssumeRole {
    /// The role's ARN.
    arn: String,
    /// What the role's trust policy asks for, if anything.
    external_id: Option<Secret>,
    /// The name that CloudTrail shows. Default: `shardgate`.
    session_name: Option<String>,
}

impl AssumeRole {
    /// The role's ARN.
    pub fn arn(&self) -> &str {
        &self.arn
    }

    /// Refuses what STS would refuse in a message that quotes the value.
    pub fn check(&self) -> Result<(), ConfigError> {
        let wrong = |key, message| Err(ConfigError::new(message).under(key).under("assume_role"));
        let fits = |text: &str, longest: usize, punctuation: &str| {
            (2..=longest).contains(&text.len())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        let parts: Vec<_> = self.arn.splitn(6, ':').collect();
        if !matches!(parts[..], ["arn", _, "iam", "", _, role] if role.starts_with("role/")) {
            return wrong("arn", "expected an ARN such as `arn:aws:iam::123456789012:role/reader`");
        }
        if self.external_id.as_ref().is_some_and(|id| !fits(id.expose(), 1224, "_+=,.@:/-")) {
            return wrong(
                "external_id",
                "expected 2 to 1224 letters, digits or any of `_+=,.@:/-`",
            );
        }
        if self.session_name.as_ref().is_some_and(|name| !fits(name, 64, "_+=,.@-")) {
            return wrong("session_name", "expected 2 to 64 letters, digits or any of `_+=,.@-`");
        }
        Ok(())
    }
}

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

fn is_url(text: &str) -> bool {
    let rest = text.strip_prefix("http://").or(text.strip_prefix("https://"));
    rest.is_some_and(|rest| !rest.is_empty() && !rest.contains('@'))
        && text.parse::<http::Uri>().is_ok()
}

/// Refuses what cannot be a region's name.
pub fn check_region(region: &str) -> Result<(), ConfigError> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || c == '-';
    if (1..=63).contains(&region.len()) && region.chars().all(is_legal) {
        return Ok(());
    }
    Err(ConfigError::new("expected a region such as `us-east-1`").under("region"))
}

/// Loads the AWS chain. The result has a region; credentials are fetched when first used.
///
/// `endpoint` is that of the service to be called. If it is an emulator's, the role is assumed there
/// too, unless `AWS_ENDPOINT_URL_STS` says otherwise.
pub async fn load(
    region: Option<&str>,
    endpoint: Option<&str>,
    role: Option<&AssumeRole>,
) -> Result<SdkConfig> {
    let mut loader = aws_config::defaults(BehaviorVersion::latest());
    if let Some(region) = region {
        loader = loader.region(Region::new(region.to_owned()));
    }
    let chain = loader.load().await;
    if chain.region().is_none() {
        // The chain's last link is the instance's metadata service, which may answer next time.
        return Err(Error::retry("no AWS region is known. Set `region` or AWS_REGION"));
    }
    let Some(role) = role else { return Ok(chain) };

    let mut sts = chain.to_builder();
    if let Some(endpoint) = endpoint.filter(|endpoint| !is_aws(endpoint)) {
        let url = std::env::var("AWS_ENDPOINT_URL_STS").unwrap_or_else(|_| endpoint.to_owned());
        sts.set_endpoint_url(Some(url));
    }
    // MSK refuses a connection that renews its token under another session name.
    let mut assume = AssumeRoleProvider::builder(&role.arn)
        .session_name(role.session_name.as_deref().unwrap_or("shardgate"))
        .configure(&sts.build());
    if let Some(id) = &role.external_id {
        assume = assume.external_id(id.expose());
    }
    let provider = SharedCredentialsProvider::new(Named(assume.build().await, role.arn.clone()));
    Ok(chain.into_builder().credentials_provider(provider).build())
}

fn is_aws(endpoint: &str) -> bool {
    let host = endpoint.split('/').nth(2).and_then(|host| host.split(':').next());
    let host = host.unwrap_or_default().to_lowercase();
    [".amazonaws.com", ".amazonaws.com.cn", ".aws"].iter().any(|suffix| host.ends_with(suffix))
}

/// Says which role a failure is about.
#[derive(Debug)]
struct Named(AssumeRoleProvider, String);

impl ProvideCredentials for Named {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            self.0.provide_credentials().await.map_err(|error| {
                let cause = explain(error.source().unwrap_or(&error));
                let failed = format!("cannot assume the role {}", self.1);
                match error {
                    // Through such a failure, the SDK goes on with the credentials that it has.
                    CredentialsError::ProviderError(_) => CredentialsError::provider_error(
                        format!("{failed}: the call to STS failed: {cause}"),
                    ),
                    _ => CredentialsError::non_recoverable(format!(
                        "{failed}: {cause}. Check its trust policy and `external_id`"
                    )),
                }
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_endpoint_of_aws_is_no_emulator() {
        assert!(is_aws("https://vpce-1.kinesis.eu-west-1.vpce.amazonaws.com:443/"));
        assert!(is_aws("https://kinesis.us-east-1.api.aws"));
        assert!(!is_aws("http://127.0.0.1:4566/a.amazonaws.com"));
    }
}
