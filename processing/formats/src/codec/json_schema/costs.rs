//! Estimates the cost of validator work that the [`budget`](super::budget) cannot observe directly.

use serde_json::Value;

use super::budget::{Costs, size};
use super::pattern::worst_case_steps;

/// The size of one error, excluding its paths and the parts of the schema that it quotes.
const ERROR_BYTES: usize = 512;

/// An error about one of these keywords holds a copy of the keyword's value.
const QUOTED: [&str; 7] =
    ["const", "dependencies", "dependentRequired", "enum", "not", "pattern", "required"];

#[derive(Default)]
pub(super) struct SchemaCosts {
    name_steps: usize,
    quoted_bytes: usize,
    path_bytes: usize,
}

impl SchemaCosts {
    pub(super) fn of<'a>(documents: impl Iterator<Item = &'a Value>) -> Self {
        let mut costs = Self::default();
        for document in documents {
            costs.path_bytes = costs.path_bytes.max(longest_path(document));
            costs.add(document);
        }
        costs
    }

    fn add(&mut self, part: &Value) {
        part.as_array().into_iter().flatten().for_each(|item| self.add(item));
        for (key, value) in part.as_object().into_iter().flatten() {
            if QUOTED.contains(&key.as_str()) {
                self.quoted_bytes = self.quoted_bytes.max(size(value));
            }
            if let ("patternProperties", Value::Object(patterns)) = (key.as_str(), value) {
                let steps = patterns.keys().map(|pattern| worst_case_steps(pattern)).sum();
                self.name_steps = self.name_steps.max(steps);
            }
            self.add(value);
        }
    }

    /// The costs of a run that only decides whether a record is valid.
    pub(super) fn to_decide(&self) -> Costs {
        Costs { name_steps: self.name_steps, error_bytes: None }
    }

    /// The costs of a run that finds the rule that `record` breaks.
    pub(super) fn to_explain(&self, record: &Value) -> Costs {
        let error_bytes = ERROR_BYTES + self.quoted_bytes + self.path_bytes + longest_path(record);
        Costs { name_steps: self.name_steps, error_bytes: Some(error_bytes) }
    }
}

/// An upper bound on the length of a JSON pointer into `value`. Escaping can double a name.
fn longest_path(value: &Value) -> usize {
    let longest = match value {
        Value::Array(items) => items.iter().map(|item| 8 + longest_path(item)).max(),
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| 1 + 2 * name.len() + longest_path(field)).max()
        }
        _ => None,
    };
    longest.unwrap_or(0)
}
