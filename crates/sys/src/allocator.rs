//! What the binary's allocator, mimalloc, offers beyond allocating.

/// Frees the calling thread's empty pages, including those that other threads have emptied, and
/// returns all of the process's free pages to the system. While another thread is in this call,
/// mimalloc skips the second step.
pub fn collect() {
    // SAFETY: the function takes no pointer, and any thread may call it at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}
