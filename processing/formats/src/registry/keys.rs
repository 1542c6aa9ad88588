//! The `registry` config key.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Context;
use shardgate_api::config::{ConfigError, Shorthand};
use shardgate_aws::{Access, AssumeRole};
use shardgate_http::Tls;

use super::client::{self, Client};
use super::confluent::{Auth, Connection};
use super::glue::{Compatibility, Glue};

/// A URL, or a map with `url` or with `type: glue`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub(crate) struct RegistryKeys(Shorthand<String, Box<Keys>>);

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Keys {
    /// The kind of registry. Default: `confluent`.
    #[serde(default, rename = "type")]
    kind: Kind,
    /// The URL of a registry with Confluent's API. Separate several URLs with commas for failover.
    url: Option<String>,
    /// The credentials for that URL.
    auth: Option<Auth>,
    /// Certificates for an `https` URL.
    tls: Option<Tls>,
    /// For `confluent`: whether the registry normalizes a schema before it compares or stores it.
    #[serde(default)]
    normalize: bool,
    /// For `glue`: the registry's name. Default: `default-registry`.
    name: Option<String>,
    /// For `glue`: the AWS region. Default: the region from the AWS provider chain.
    region: Option<String>,
    /// For `glue`: a URL to call instead of the AWS endpoint.
    endpoint: Option<String>,
    /// For `glue`: an IAM role to assume.
    assume_role: Option<AssumeRole>,
    /// For `glue`: how `encode` compresses each record. Default: `none`.
    compression: Option<Compression>,
    /// For `glue`: the compatibility mode of a schema that `encode` creates. Default: `backward`.
    compatibility: Option<Compatibility>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// A registry with Confluent's API.
    #[default]
    Confluent,
    /// AWS Glue Schema Registry.
    Glue,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Compression {
    None,
    Zlib,
}

impl RegistryKeys {
    /// `uses_guids` is for records that have their schema's id in a header.
    pub(crate) fn build(self, uses_guids: bool, context: &Context) -> Result<Client, ConfigError> {
        let keys = match self.0 {
            Shorthand::Short(url) => Keys { url: Some(url), ..Keys::default() },
            Shorthand::Long(keys) => *keys,
        };
        let owners = [
            ("url", keys.url.is_some(), Kind::Confluent),
            ("auth", keys.auth.is_some(), Kind::Confluent),
            ("tls", keys.tls.is_some(), Kind::Confluent),
            ("normalize", keys.normalize, Kind::Confluent),
            ("name", keys.name.is_some(), Kind::Glue),
            ("region", keys.region.is_some(), Kind::Glue),
            ("endpoint", keys.endpoint.is_some(), Kind::Glue),
            ("assume_role", keys.assume_role.is_some(), Kind::Glue),
            ("compression", keys.compression.is_some(), Kind::Glue),
            ("compatibility", keys.compatibility.is_some(), Kind::Glue),
        ];
        if let Some((key, _, owner)) =
            owners.into_iter().find(|(_, is_set, owner)| *is_set && *owner != keys.kind)
        {
            let message = if owner == Kind::Glue {
                "needs `type: glue`"
            } else {
                "has no effect with `type: glue`"
            };
            return Err(ConfigError::new(message).under(key));
        }
        if keys.kind == Kind::Glue {
            if uses_guids {
                return Err(ConfigError::new(
                    "Glue's serializers put no id in a header; remove `id_in`",
                ));
            }
            let access = Access {
                region: keys.region,
                endpoint: keys.endpoint,
                assume_role: keys.assume_role,
            };
            let compresses = keys.compression == Some(Compression::Zlib);
            let glue =
                Glue::new(access, keys.name, compresses, keys.compatibility.unwrap_or_default())?;
            return Ok(Client(client::Kind::Glue(glue.into())));
        }
        let url = keys.url.ok_or_else(|| ConfigError::missing("url"))?;
        let mut connection = Connection::new(&url, keys.auth, keys.tls, context)?;
        (connection.normalizes, connection.uses_guids) = (keys.normalize, uses_guids);
        Ok(Client(client::Kind::Confluent(connection.into())))
    }
}
