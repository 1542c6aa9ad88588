//! Evaluates IAM identity policies: statements that allow or deny actions on resources.

use serde::Deserialize;

/// A field that the fake does not evaluate, such as `Condition`, is rejected rather than ignored.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub(crate) struct Policy {
    #[serde(rename = "Version")]
    _version: String,
    statement: Vec<Statement>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Statement {
    effect: Effect,
    action: Vec<String>,
    resource: Vec<String>,
}

#[derive(Deserialize, PartialEq)]
enum Effect {
    Allow,
    Deny,
}

impl Policy {
    /// Whether a statement allows the action on the resource, and none denies it.
    pub(crate) fn allows(&self, action: &str, resource: &str) -> bool {
        let has = |effect| {
            self.statement.iter().any(|statement| {
                statement.effect == effect
                    && statement.action.iter().any(|pattern| matches(pattern, action))
                    && statement.resource.iter().any(|pattern| matches(pattern, resource))
            })
        };
        has(Effect::Allow) && !has(Effect::Deny)
    }
}

/// A `*` in the pattern stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(prefix).is_some_and(|text| {
        (0..=text.len()).filter_map(|start| text.get(start..)).any(|tail| matches(rest, tail))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_is_allowed_and_not_denied_passes() {
        let policy = json!({ "Version": "2012-10-17", "Statement": [
            { "Effect": "Allow", "Action": ["kinesis:Get*"], "Resource": ["arn:*:stream/a:*"] },
            { "Effect": "Deny", "Action": ["*"], "Resource": ["arn:1:stream/a:9"] },
        ] });
        let policy: Policy = serde_json::from_value(policy).unwrap();
        assert!(policy.allows("kinesis:GetRecords", "arn:1:stream/a:7"));
        assert!(!policy.allows("kinesis:PutRecords", "arn:1:stream/a:7"));
        assert!(!policy.allows("kinesis:GetRecords", "arn:1:stream/a"));
        assert!(!policy.allows("kinesis:GetRecords", "arn:1:stream/a:9"));
    }
}
