//! What operators do to a pipeline, apart from running it.

pub(crate) mod dlq_replay;
mod offset_rules;
pub(crate) mod offsets;
pub(crate) mod split_status;
pub(crate) mod transform_test;
