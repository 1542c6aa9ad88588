//! In-memory connectors that test the suites. Each passes its suite, and fails it once a fault is
//! switched on.

mod network_sink;
mod sink;
mod source;
mod store;
mod transform;

use std::thread;

use crate::Failure;

/// Asserts that `check` passes without a fault, and that each of `faults` fails with its expected
/// phrase.
fn assert_found(check: fn(&str) -> Result<(), Failure>, faults: &[(&str, &str)]) {
    check("none").unwrap();
    thread::scope(|scope| {
        for (fault, words) in faults {
            scope.spawn(move || {
                let message = check(fault).expect_err(fault).to_string();
                assert!(message.contains(words), "{fault}: {message}");
            });
        }
    });
}
