//! Describes the IAM permissions that a connector needs.

use shardgate_api::{Need, NeedKind};

/// Builds the IAM permissions that a connector returns from its `needs` method.
///
/// Each statement is a list of actions and the ARN of the resource that they apply to. `role` is
/// the ARN of the role that needs them, or an empty string for the worker's own identity. With a
/// role, the result also lets the worker assume that role.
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
