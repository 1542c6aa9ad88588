//! Transforms that keep state between records. The state is committed with the checkpoints.

mod batch;
mod dedupe;
mod digest;

use shardgate_api::Registry;

pub(crate) fn register(registry: Registry) -> Registry {
    registry.transform::<dedupe::DedupeConfig>().transform::<batch::BatchConfig>()
}
