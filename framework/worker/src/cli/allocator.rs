//! Keeps resident memory near `memory_limit`, however many cores the machine has.

/// Limits glibc's allocator to one arena. By default each thread gets its own arena, which keeps
/// its peak size. Even two arenas can exceed `memory_limit` by half. Call this before any thread
/// starts.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub(crate) fn limit_arenas() {
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: `mallopt` takes no pointer, and only sets a number under the allocator's own
        // lock.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn limit_arenas() {}
