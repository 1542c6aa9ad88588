//! Statements of IAM policies.

use shardgate_api::{Need, NeedKind};

/// The second part of the ARNs in `region`.
pub fn partition(region: &str) -> &'static str {
    match region {
        _ if region.starts_with("cn-") => "aws-cn",
        _ if region.starts_with("us-gov-") => "aws-us-gov",
        _ => "aws",
    }
}

/// Allows `role` these actions on these resources, and the worker to assume it. An empty `role` is the worker's own.
pub fn allow<S: AsRef<str>>(
    role: &str,
    statements: impl IntoIterator<Item = (Vec<S>, String)>,
) -> Vec<Need> {
    let needs = statements
        .into_iter()
        .map(|(actions, arn)| Need::new(NeedKind::Iam, arn, &actions).at(role));
    needs
        .chain((!role.is_empty()).then(|| Need::new(NeedKind::Iam, role, &["sts:AssumeRole"])))
        .collect()
}
