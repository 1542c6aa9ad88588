//! The `registry.auth` key.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret};
use shardgate_http::{AuthKind, HeaderMap};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::registry) struct Auth {
    /// The authentication method. Default: inferred from the other keys.
    #[serde(rename = "type")]
    kind: Option<Kind>,
    /// The user name, for `basic`.
    username: Option<String>,
    /// The password, for `basic`.
    password: Option<Secret>,
    /// The user name and password together as `USERNAME:PASSWORD`, for `basic`.
    credentials: Option<Secret>,
    /// The token, for `bearer`.
    token: Option<Secret>,
    /// The URL that issues tokens, for `oauth`.
    token_endpoint: Option<String>,
    /// The client's id, for `oauth`.
    client_id: Option<String>,
    /// The client's secret, for `oauth`.
    client_secret: Option<Secret>,
    /// The scope to ask for, for `oauth`.
    scope: Option<String>,
    /// For a token on Confluent Cloud: the registry's cluster id, such as `lsrc-a1b2c3`.
    logical_cluster: Option<String>,
    /// For a token on Confluent Cloud: the identity pool's id.
    identity_pool_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Basic,
    Bearer,
    Oauth,
}

impl Auth {
    /// Returns the login, and the headers that Confluent Cloud needs in addition.
    pub(super) fn split(self) -> Result<(shardgate_http::Auth, HeaderMap), ConfigError> {
        let mut auth = shardgate_http::Auth::default();
        auth.kind = self.kind.map(|kind| match kind {
            Kind::Basic => AuthKind::Basic,
            Kind::Bearer => AuthKind::Bearer,
            Kind::Oauth => AuthKind::Oauth,
        });
        (auth.username, auth.password) = (self.username, self.password);
        (auth.credentials, auth.token) = (self.credentials, self.token);
        (auth.token_endpoint, auth.scope) = (self.token_endpoint, self.scope);
        (auth.client_id, auth.client_secret) = (self.client_id, self.client_secret);

        let mut headers = HeaderMap::new();
        for (key, name, value) in [
            ("logical_cluster", "target-sr-cluster", self.logical_cluster),
            ("identity_pool_id", "confluent-identity-pool-id", self.identity_pool_id),
        ] {
            let Some(value) = value else { continue };
            let invalid =
                |_| ConfigError::new("has a character that a header cannot have").under(key);
            headers.insert(name, value.parse().map_err(invalid)?);
        }
        Ok((auth, headers))
    }
}
