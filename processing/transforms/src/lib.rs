//! The built-in transforms and predicates. `docs/transforms.md` describes them for users.

mod batch;
mod connect;
mod decoders;
mod dedupe;
mod digest;
mod jq;
mod parts;

use shardgate_api::Registry;

/// Adds every transform and predicate of this crate to `registry`.
#[must_use]
pub fn register(registry: Registry) -> Registry {
    decoders::register(connect::register(registry))
        .transform::<jq::JqConfig>()
        .predicate::<jq::ConditionConfig>()
        .transform::<dedupe::DedupeConfig>()
        .transform::<batch::BatchConfig>()
}
