//! Logs this worker's worst-case memory use, and warns if its container's limit is lower.

use std::time::{Duration, Instant};

use tracing::{info, warn};

/// The files with the container's memory limit, for cgroup v2 and cgroup v1.
const LIMIT_FILES: [&str; 2] =
    ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

/// Tasks and splits arrive one by one, so a changed figure is logged only after this delay.
const SETTLE_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct MemoryReport {
    logged: usize,
    differs_since: Option<Instant>,
}

impl MemoryReport {
    /// Logs `needed` bytes if that differs by more than 5% from the last logged figure.
    pub(super) fn update(&mut self, needed: usize, now: Instant) {
        if needed.abs_diff(self.logged) <= self.logged / 20 {
            self.differs_since = None;
            return;
        }
        if now - *self.differs_since.get_or_insert(now) < SETTLE_TIME {
            return;
        }
        *self = Self { logged: needed, differs_since: None };
        let needed_mib = needed.div_ceil(1 << 20);
        match container_limit().filter(|limit| *limit < needed) {
            None => info!(
                needed_mib,
                "the most memory that this worker can need with its present tasks"
            ),
            Some(limit) => warn!(
                needed_mib,
                container_mib = limit >> 20,
                "the container's memory limit is below the most that this worker can need with its present \
                 tasks, so a backlog can get the worker killed. Raise the limit, or lower `memory_limit` or \
                 `state_limit`; docs/guarantees.md has the formula under G7"
            ),
        }
    }
}

fn container_limit() -> Option<usize> {
    LIMIT_FILES.iter().find_map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok())
}
