//! Statements of IAM policies.

use shardgate_api::{Need, NeedKind};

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
