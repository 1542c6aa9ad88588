//! Connectors in memory that pass their suite, and fail it with each fault that they can be given.

mod sink;
mod source;
mod store;
mod transform;

use std::thread;

use crate::Failure;

/// `check` passes with no fault, and with each of `faults` fails with the words beside it.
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
