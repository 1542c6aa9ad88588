//! The limit on open file descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

/// What to ask for if there is no hard limit. macOS refuses an unlimited soft limit.
const WITHOUT_HARD_LIMIT: u64 = 65_536;

/// Raises the soft limit to the hard one. The usual soft limit of 1,024 is used up by the Kafka
/// clients of a few dozen pipelines, and the worker then accepts no connection, not even for `/healthz`.
pub(crate) fn raise_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(WITHOUT_HARD_LIMIT);
    if let Some(current) = current.filter(|current| *current < wanted)
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
    {
        warn!(%error, limit = current, "cannot raise the limit on open files; raise `ulimit -n`");
    }
}
