//! Decides the region, endpoint and role with which a stream is reached.

use shardgate_api::config::ConfigError;
use shardgate_aws::{Access, partition};

use crate::client::arn::{Arn, is_name};

/// Validates `stream`, a name or an ARN, and fills the gaps in its `own` settings from `defaults`.
pub(crate) fn resolve_access(
    stream: &str,
    own: Access,
    defaults: &Access,
) -> Result<Access, ConfigError> {
    let invalid = |key, message| Err(ConfigError::new(message).under(key));
    let arn = Arn::parse(stream);
    if !is_name(arn.as_ref().map_or(stream, |arn| arn.name)) {
        return invalid(
            "stream",
            "expected a stream's ARN, or its name: 1 to 128 letters, digits, `_`, `.` or `-`",
        );
    }
    let region = match (arn, own.region) {
        (Some(arn), Some(region)) if arn.region != region => {
            return invalid("region", "differs from the region in the stream's ARN; remove it");
        }
        (Some(arn), _) => Some(arn.region.to_owned()),
        (None, region) => region.or_else(|| defaults.region.clone()),
    };
    let access = Access {
        region,
        endpoint: own.endpoint.or_else(|| defaults.endpoint.clone()),
        assume_role: own.assume_role.or_else(|| defaults.assume_role.clone()),
    };
    access.check().map(|()| access)
}

/// The stream's ARN for an IAM policy. An unknown account or region becomes `*`.
pub(crate) fn iam_resource(stream: &str, access: &Access) -> String {
    let region = access.region.as_deref().unwrap_or("*");
    match Arn::parse(stream) {
        Some(_) => stream.to_owned(),
        None => format!("arn:{}:kinesis:{region}:*:stream/{stream}", partition(region)),
    }
}
