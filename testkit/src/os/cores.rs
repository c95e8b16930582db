//! Making ranks share cores, however many the machine has.

use std::mem;

/// Keeps this thread, and those that it starts, to the first `count` cores that it may use.
pub fn keep_to_cores(count: usize) {
    // SAFETY: an empty set is all zeros, and each call is given the set with its own size.
    unsafe {
        let mut cores: libc::cpu_set_t = mem::zeroed();
        assert_eq!(libc::sched_getaffinity(0, size_of_val(&cores), &mut cores), 0);
        let allowed = (0..8 * size_of_val(&cores)).filter(|&core| libc::CPU_ISSET(core, &cores));
        for core in allowed.skip(count).collect::<Vec<_>>() {
            libc::CPU_CLR(core, &mut cores);
        }
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
    }
}
