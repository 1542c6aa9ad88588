//! Limits the stack that validating a record uses.
//!
//! The validator recurses once for each subschema that applies to a value, at each nesting level of
//! the record.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::References;

/// The maximum recursion depth: the record's nesting levels, times the longest chain of nested
/// subschemas that applies to one value.
const MAX_CALLS: usize = 512;

/// Returns the maximum nesting depth of a record for this schema.
pub(super) fn max_levels(root: &Value, references: &References) -> Result<usize, String> {
    let mut chains = Chains { references, lengths: HashMap::new(), unfollowed: HashSet::new() };
    let mut documents = references.0.iter().map(|(_, schema)| schema).chain([root]);
    let longest =
        documents.try_fold(1, |most, each| Some(chains.longest_in(each, each)?.max(most)));
    // References by name are not followed, so assume that each leads to the longest chain.
    let calls = longest.map(|longest| longest * (1 + chains.unfollowed.len()));
    calls.map(|calls| MAX_CALLS / calls).filter(|levels| *levels > 1).ok_or_else(|| {
        format!(
            "it can apply more than {} subschemas within one another to one value",
            MAX_CALLS / 2
        )
    })
}

struct Chains<'a> {
    references: &'a References,
    lengths: HashMap<*const Value, usize>,
    unfollowed: HashSet<&'a str>,
}

impl<'a> Chains<'a> {
    fn longest_in(&mut self, part: &'a Value, document: &'a Value) -> Option<usize> {
        let (own, inner) = match part {
            Value::Object(keys) => (self.length(part, document, 0)?, keys.values().collect()),
            Value::Array(items) => (0, items.iter().collect()),
            _ => (0, Vec::new()),
        };
        inner
            .into_iter()
            .try_fold(own, |most, each| Some(self.longest_in(each, document)?.max(most)))
    }

    /// Returns the length of the longest chain from `schema`, or `None` if the chain is too long or
    /// cyclic.
    fn length(&mut self, schema: &'a Value, document: &'a Value, before: usize) -> Option<usize> {
        if let Some(length) = self.lengths.get(&(schema as *const _)) {
            return Some(*length);
        }
        if before > MAX_CALLS {
            return None;
        }
        let mut next = Vec::new();
        for (key, value) in schema.as_object().into_iter().flatten() {
            match (&**key, value) {
                ("$ref" | "$dynamicRef" | "$recursiveRef", Value::String(target)) => {
                    match self.references.follow(target, document) {
                        Some(found) => next.push(found),
                        None => drop(self.unfollowed.insert(target)),
                    }
                }
                ("allOf" | "anyOf" | "oneOf", Value::Array(all)) => {
                    next.extend(all.iter().map(|each| (each, document)));
                }
                ("dependencies" | "dependentSchemas", Value::Object(all)) => {
                    next.extend(all.values().map(|each| (each, document)));
                }
                ("not" | "if" | "then" | "else", _) => next.push((value, document)),
                _ => {}
            }
        }
        let mut length = 1;
        for (inner, document) in next {
            length = length.max(1 + self.length(inner, document, before + 1)?);
        }
        self.lengths.insert(schema, length);
        Some(length)
    }
}
