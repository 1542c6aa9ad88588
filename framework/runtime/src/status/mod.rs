//! What tasks report: their state, their lag, their metrics and their memory needs.

pub(crate) mod dead_letters;
pub(crate) mod lag;
pub(crate) mod log_throttle;
pub(crate) mod memory_formula;
pub(crate) mod task;
