//! What operators do to a pipeline, apart from running it.

pub(crate) mod dlq_replay;
mod offset_rules;
pub(crate) mod offsets;
pub(crate) mod reread;
mod source_scan;
pub(crate) mod split_status;
pub(crate) mod transform_test;
