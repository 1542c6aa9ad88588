//! Logs, metrics and health probes.

mod logs;
mod metrics;
pub(crate) mod probes;

pub(crate) use self::logs::{LogFormat, is_logger, levels, parse_level, set_level, start_logs};
pub(crate) use self::metrics::start_metrics;
