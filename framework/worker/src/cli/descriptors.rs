//! Raises the process's limit on open file descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

/// The soft limit to request if there is no hard limit. macOS refuses an unlimited soft limit.
const WITHOUT_HARD_LIMIT: u64 = 65_536;

/// Raises the soft limit to the hard limit. The Kafka clients of a few dozen pipelines use up the
/// usual soft limit of 1,024. The worker could then accept no connection, not even for `/healthz`.
pub(crate) fn raise_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(WITHOUT_HARD_LIMIT);
    if let Some(current) = current.filter(|current| *current < wanted)
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
    {
        warn!(%error, limit = current, "cannot raise the limit on open files; raise `ulimit -n`");
    }
}
