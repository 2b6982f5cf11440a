//! Keeps the daemon's memory near what it really uses.
//!
//! An upload frees tens of megabytes in each of many threads' arenas, which glibc would otherwise keep.

/// Left alone, glibc raises its trim threshold to twice the largest buffer that it has seen freed. Every arena then
/// keeps that much at its top, where [`return_freed`] does not reach: 100 MB in all, with 10 MB in use.
pub fn fix_thresholds() {
    // Packs stay on the heap, so that one upload's buffers are not cleared anew by the kernel for each.
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_TRIM_THRESHOLD, 2 << 20), (libc::M_MMAP_THRESHOLD, 32 << 20)] {
        // SAFETY: `mallopt` takes no pointers, and locks the allocator while it changes the setting.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Gives back the holes inside the arenas.
pub fn return_freed() {
    // SAFETY: it takes no pointers, and may be called from any thread at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
