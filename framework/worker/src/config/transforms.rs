//! Builds the steps of a pipeline's `transforms` list.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use shardgate_api::config::{self, ConfigError};
use shardgate_api::{Context, Registry};
use shardgate_runtime::{Condition, Step};

use super::check_name;

/// Bounds the stack depth: each step that splits a record adds one level of calls.
pub(crate) const MAX_STEPS: usize = 64;

/// Builds the steps, or returns the first error of each invalid item.
pub(super) fn build(
    items: &[Value],
    registry: &Registry,
    context: &Context,
) -> Result<Arc<[Step]>, Vec<ConfigError>> {
    if items.len() > MAX_STEPS {
        return Err(vec![
            ConfigError::new(format!("may have up to {MAX_STEPS} items")).under("transforms"),
        ]);
    }
    let (mut steps, mut errors) = (Vec::new(), Vec::new());
    for (index, item) in items.iter().enumerate() {
        match step(item, &steps, registry, context) {
            Ok(step) => steps.push(step),
            Err(error) => errors.push(error.under(index.to_string()).under("transforms")),
        }
    }
    if errors.is_empty() { Ok(steps.into()) } else { Err(errors) }
}

#[derive(Deserialize)]
struct StepKeys {
    id: Option<String>,
    #[serde(default)]
    redacts: bool,
}

fn step(
    item: &Value,
    before: &[Step],
    registry: &Registry,
    context: &Context,
) -> Result<Step, ConfigError> {
    let mut keys = item.as_object().cloned().unwrap_or_default();
    let when = keys.shift_remove("when");
    keys.shift_remove("id");
    keys.shift_remove("redacts");
    let (kind, transform) = registry.build_transform(&keys.into(), context)?;
    let when = when.map(|when| condition(when, registry, context)).transpose();
    let when = when.map_err(|error| error.under("when"))?;

    let is_taken = |id: &str| before.iter().any(|step| step.id == id);
    let StepKeys { id: given, redacts } = config::parse(item)?;
    let is_named = given.is_some();
    let id = match given {
        Some(id) if is_taken(&id) => {
            return Err(ConfigError::new("an earlier transform has this id too").under("id"));
        }
        Some(id) => check_name(&id).map(|()| id).map_err(|error| error.under("id"))?,
        None if !is_taken(kind) => kind.into(),
        // With a numbered id, reordering the list would give it another transform's state.
        None if transform.is_stateful() => {
            return Err(ConfigError::new(format!(
                "state is stored by `id`, and two transforms have the id `{kind}`. Give the one \
                 that is new an `id` of its own"
            )));
        }
        None => (2..).map(|n| format!("{kind}-{n}")).find(|id| !is_taken(id)).unwrap_or_default(),
    };
    Ok(Step { kind, id, is_named, redacts, when, transform })
}

#[derive(Deserialize)]
struct Negatable {
    #[serde(default)]
    negate: bool,
}

fn condition(
    when: Value,
    registry: &Registry,
    context: &Context,
) -> Result<Condition, ConfigError> {
    match when {
        Value::String(expression) => {
            let predicate = registry
                .build_predicate(&json!({ "type": "jq", "expression": expression }), context);
            Ok(Condition {
                predicate: predicate.map_err(|error| error.moved_to(Vec::new()))?,
                negate: false,
            })
        }
        Value::Object(mut keys) => {
            let Negatable { negate } = config::parse(&keys.clone().into())?;
            keys.shift_remove("negate");
            Ok(Condition { predicate: registry.build_predicate(&keys.into(), context)?, negate })
        }
        // An empty `when` on a `filter` would drop everything.
        _ => Err(ConfigError::new("expected a jq expression, or a map with a `type`")),
    }
}
