//! The `encryption` key, which sets the server-side encryption of each new object.

use object_store::aws::AmazonS3Builder;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Need, NeedKind, Result};
use shardgate_aws::{Access, allow, partition};

/// Every write needs the first action. Multipart uploads and copies also need the second.
const KMS_ACTIONS: [&str; 2] = ["kms:GenerateDataKey", "kms:Decrypt"];

/// The server-side encryption of new objects.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Encryption {
    /// The kind of encryption. Default: `sse_kms`.
    #[serde(rename = "type", default)]
    kind: Kind,
    /// The KMS key's ARN, id or alias. Default: the key that AWS manages, `aws/s3`.
    kms_key_id: Option<String>,
    /// For `sse_kms`: whether to use an S3 Bucket Key, which saves calls to KMS. Default: the bucket's setting.
    bucket_key: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// Encrypt with a KMS key.
    #[default]
    SseKms,
    /// Encrypt in two layers with a KMS key.
    DsseKms,
    /// Encrypt with keys that S3 manages.
    SseS3,
}

impl Encryption {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let wrong = |key, message| Err(ConfigError::new(message).under(key));
        let is_legal = |c: char| c.is_ascii_alphanumeric() || ":/_-".contains(c);
        match &self.kms_key_id {
            Some(_) if self.kind == Kind::SseS3 => {
                wrong("kms_key_id", "`sse_s3` uses no KMS key; remove it, or set `type: sse_kms`")
            }
            Some(id) if !(1..=2048).contains(&id.len()) || !id.chars().all(is_legal) => wrong(
                "kms_key_id",
                "expected a KMS key's ARN, its id, or an alias such as `alias/lake`",
            ),
            _ if self.bucket_key.is_some() && self.kind != Kind::SseKms => {
                wrong("bucket_key", "is only for `type: sse_kms`; remove it")
            }
            _ => Ok(()),
        }
    }

    /// Makes the client send the encryption headers.
    pub(crate) fn apply(&self, mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
        let algorithm = match self.kind {
            Kind::SseKms => "aws:kms",
            Kind::DsseKms => "aws:kms:dsse",
            Kind::SseS3 => "AES256",
        };
        // The builder's typed methods cover neither SSE-S3 nor KMS without a key.
        for (key, value) in [
            ("aws_server_side_encryption", Some(algorithm)),
            ("aws_sse_kms_key_id", self.kms_key_id.as_deref()),
        ] {
            if let Some(value) = value {
                builder = builder.with_config(key.parse().map_err(Error::fail)?, value);
            }
        }
        Ok(match self.bucket_key {
            Some(is_enabled) => builder.with_bucket_key(is_enabled),
            None => builder,
        })
    }

    /// The permissions that the sink needs on the KMS key. The key that AWS manages needs none.
    pub(crate) fn needs(&self, access: &Access) -> Vec<Need> {
        let Some(id) = &self.kms_key_id else { return Vec::new() };
        if id.starts_with("alias/") || id.contains(":alias/") {
            // An alias in a policy's `Resource` grants nothing on the key behind it.
            return vec![Need::new(
                NeedKind::Other,
                format!("the KMS key behind {id}"),
                &KMS_ACTIONS,
            )];
        }
        let region = access.region.as_deref().unwrap_or("*");
        let arn = if id.starts_with("arn:") {
            id.clone()
        } else {
            format!("arn:{}:kms:{region}:*:key/{id}", partition(region))
        };
        allow(access.role(), [(KMS_ACTIONS.to_vec(), arn)])
    }
}
