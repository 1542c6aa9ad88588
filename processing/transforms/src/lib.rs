//! The built-in transforms and predicates. `docs/transforms.md` describes them for users.

mod connect;
mod decoders;
mod jq;
mod parts;
mod stateful;

use shardgate_api::Registry;

/// Adds every transform and predicate of this crate to `registry`.
#[must_use]
pub fn register(registry: Registry) -> Registry {
    let registry = decoders::register(connect::register(registry))
        .transform::<jq::JqConfig>()
        .predicate::<jq::ConditionConfig>();
    stateful::register(registry)
}
