//! Parses the sink's URL, which names a bucket and prefix or a local folder.

use std::path::PathBuf;

use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Need, NeedKind};
use shardgate_objects::S3Settings;

use crate::layout::check_part;

const MAX_PREFIX_BYTES: usize = 300;

pub(crate) struct Address {
    /// The URL, without a trailing `/`.
    pub url: String,
    pub kind: Kind,
}

pub(crate) enum Kind {
    S3 { bucket: String, prefix: String, client: Box<S3Settings> },
    Local(PathBuf),
}

impl Address {
    pub(crate) fn new(
        url: &str,
        client: S3Settings,
        context: &Context,
    ) -> Result<Self, ConfigError> {
        client.check()?;
        let url = url.trim().trim_end_matches('/');
        let kind = Self::kind(url, client, context).map_err(|error| error.under("url"))?;
        Ok(Self { url: url.to_owned(), kind })
    }

    /// Returns the local folder, or `None` for a bucket.
    pub(crate) fn folder(&self) -> Option<&std::path::Path> {
        match &self.kind {
            Kind::Local(folder) => Some(folder),
            Kind::S3 { .. } => None,
        }
    }

    pub(crate) fn needs(&self) -> Vec<Need> {
        let Kind::S3 { bucket, prefix, client } = &self.kind else {
            return vec![Need::new(
                NeedKind::Other,
                format!("the folder {}", self.url),
                &["read", "write"],
            )];
        };
        client.needs(bucket, prefix)
    }

    fn kind(url: &str, client: S3Settings, context: &Context) -> Result<Kind, ConfigError> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let is_bucket = (3..=255).contains(&bucket.len()) && bucket.chars().all(is_legal);
        match &*scheme.to_lowercase() {
            "file" if !client.is_default() => Err(ConfigError::new(
                "a local folder takes no `region`, `endpoint`, `assume_role`, `encryption` or `checksum`",
            )),
            "file" if rest.starts_with(['/', '.']) => context.path(rest).map(Kind::Local),
            "s3" | "s3a" if prefix.len() > MAX_PREFIX_BYTES => {
                Err(ConfigError::new(format!("the prefix may have up to {MAX_PREFIX_BYTES} bytes")))
            }
            "s3" | "s3a" if is_bucket => {
                prefix.split_terminator('/').try_for_each(check_part)?;
                Ok(Kind::S3 {
                    bucket: bucket.into(),
                    prefix: format!("{prefix}/"),
                    client: Box::new(client),
                })
            }
            _ => Err(ConfigError::new(
                "expected `s3://BUCKET/PREFIX`, `file:///FOLDER` or `file://./FOLDER`",
            )),
        }
    }
}
