//! Keeps resident memory near `memory_limit`, however many cores the machine has.

/// glibc gives each thread an arena of its own, and each arena keeps the largest page that it ever
/// held. With 32 threads that doubles the worker's resident memory. Call this before any thread starts.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub(crate) fn limit_arenas() {
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: it takes no pointer, and only sets a number under the allocator's own lock.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn limit_arenas() {}
