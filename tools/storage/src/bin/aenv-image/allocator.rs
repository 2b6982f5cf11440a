//! Keeps an import's memory near what it really uses.

/// Makes glibc give large buffers back as soon as they are freed.
///
/// By default it raises both thresholds once it sees a large buffer freed, and from then on every thread
/// that has built a pack keeps that much in an arena of its own. For a 3 GB image, that made the peak 350 MB
/// where this makes it about 235.
pub fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)] {
        // SAFETY: `mallopt` takes no pointers, and locks the allocator while it changes the setting.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
