//! The `auth` config key: SASL mechanisms and their credentials.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret};
use shardgate_aws::AssumeRole;
use shardgate_oauth::Endpoint;

use super::msk::{self, Signer};
use super::token::{Issuer, Tokens};
use super::{Settings, check_readable};

/// How to log in with SASL.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Auth {
    /// The mechanism.
    #[serde(rename = "type")]
    mechanism: Mechanism,
    /// For `plain` and SCRAM.
    username: Option<String>,
    /// For `plain` and SCRAM.
    password: Option<Secret>,
    /// For `oauthbearer`: the URL that issues tokens for `client_id` and `client_secret`.
    token_endpoint: Option<String>,
    /// For `token_endpoint`.
    client_id: Option<String>,
    /// For `token_endpoint`.
    client_secret: Option<Secret>,
    /// For `token_endpoint`: the scopes to request, separated by spaces.
    scope: Option<String>,
    /// For `oauthbearer`: a file in which another program keeps a current token.
    token_file: Option<String>,
    /// For `oauthbearer`: a token that is never renewed.
    token: Option<Secret>,
    /// For `oauthbearer`: SASL extensions, such as Confluent Cloud's `logicalCluster`.
    extensions: Option<BTreeMap<String, String>>,
    /// For `aws_msk_iam`. Default: the region in the brokers' names, else the AWS chain's.
    region: Option<String>,
    /// For `aws_msk_iam`: a role to assume.
    assume_role: Option<AssumeRole>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mechanism {
    Plain,
    #[serde(rename = "scram_sha_256")]
    ScramSha256,
    #[serde(rename = "scram_sha_512")]
    ScramSha512,
    Oauthbearer,
    AwsMskIam,
}

impl Auth {
    pub(crate) fn needs_tls(&self) -> bool {
        self.mechanism == Mechanism::AwsMskIam
    }

    /// Whether the mechanism sends the secret itself to the broker. SCRAM sends only a proof.
    pub(crate) fn sends_secret(&self) -> bool {
        matches!(self.mechanism, Mechanism::Plain | Mechanism::Oauthbearer)
    }

    /// `Some` with `aws_msk_iam`: the ARN of the role to assume, or an empty string if there is
    /// none.
    pub(crate) fn iam_role(&self) -> Option<String> {
        let role = self.assume_role.as_ref().map(AssumeRole::arn).unwrap_or_default();
        (self.mechanism == Mechanism::AwsMskIam).then(|| role.to_owned())
    }

    /// Validates the keys. Returns the librdkafka settings, and the token source if the mechanism
    /// needs one.
    pub(crate) fn build(
        mut self,
        brokers: &str,
    ) -> Result<(Settings, Option<Tokens>), ConfigError> {
        let name = match self.mechanism {
            Mechanism::Plain => "PLAIN",
            Mechanism::ScramSha256 => "SCRAM-SHA-256",
            Mechanism::ScramSha512 => "SCRAM-SHA-512",
            Mechanism::Oauthbearer | Mechanism::AwsMskIam => "OAUTHBEARER",
        };
        let mut settings = vec![("sasl.mechanisms", name.to_owned())];
        let tokens = match self.mechanism {
            Mechanism::Oauthbearer => {
                Some(Tokens::new(self.take_issuer()?, self.take_extensions()?))
            }
            Mechanism::AwsMskIam => {
                let region = self.region.take().or_else(|| msk::region_of(brokers));
                let signer = Signer::new(region, self.assume_role.take())?;
                Some(Tokens::new(Issuer::Msk(Box::new(signer)), Vec::new()))
            }
            _ => {
                let username = required("username", self.username.take())?;
                let password = required("password", self.password.take().map(exposed))?;
                settings.extend([("sasl.username", username), ("sasl.password", password)]);
                None
            }
        };
        match self.unused_key() {
            Some(key) => {
                Err(ConfigError::new("does not go with the other keys of `auth`; remove it")
                    .under(key))
            }
            None => Ok((settings, tokens)),
        }
    }

    fn take_issuer(&mut self) -> Result<Issuer, ConfigError> {
        if let Some(url) = self.token_endpoint.take() {
            let id = required("client_id", self.client_id.take())?;
            let secret = required("client_secret", self.client_secret.take().map(exposed))?;
            Ok(Issuer::Endpoint(Endpoint::new(&url, id, secret, self.scope.take())?))
        } else if let Some(path) = self.token_file.take() {
            check_readable("token_file", &path)?;
            Ok(Issuer::File(path))
        } else if let Some(token) = self.token.take() {
            Ok(Issuer::Fixed(token))
        } else {
            Err(ConfigError::new("needs one of `token_endpoint`, `token_file` and `token`"))
        }
    }

    /// Validates the extensions against RFC 7628, and returns them as alternating names and values.
    fn take_extensions(&mut self) -> Result<Vec<String>, ConfigError> {
        let mut flat = Vec::new();
        for (name, value) in self.extensions.take().unwrap_or_default() {
            let is_name = !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphabetic());
            if !is_name || name == "auth" || !value.bytes().all(|b| (b' '..=b'~').contains(&b)) {
                let expected = "expected a name of letters other than `auth`, and a value in ASCII";
                return Err(ConfigError::new(expected).under(name).under("extensions"));
            }
            flat.extend([name, value]);
        }
        Ok(flat)
    }

    /// Returns a key that is set but that the mechanism does not use.
    fn unused_key(&self) -> Option<&'static str> {
        let keys = [
            ("username", self.username.is_some()),
            ("password", self.password.is_some()),
            ("token_endpoint", self.token_endpoint.is_some()),
            ("client_id", self.client_id.is_some()),
            ("client_secret", self.client_secret.is_some()),
            ("scope", self.scope.is_some()),
            ("token_file", self.token_file.is_some()),
            ("token", self.token.is_some()),
            ("extensions", self.extensions.is_some()),
            ("region", self.region.is_some()),
            ("assume_role", self.assume_role.is_some()),
        ];
        keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key))
    }
}

fn exposed(secret: Secret) -> String {
    secret.expose().to_owned()
}

fn required(key: &str, value: Option<String>) -> Result<String, ConfigError> {
    match value {
        None => Err(ConfigError::missing(key)),
        Some(value) if value.is_empty() || value.contains('\0') => {
            Err(ConfigError::new("must not be empty or contain a NUL character").under(key))
        }
        Some(value) => Ok(value),
    }
}
