//! Limits the steps, memory and stack of one run of an expression.
//!
//! jaq cannot be interrupted, and the expression's own `try` could catch an error. So a run that
//! exceeds a limit is stopped by unwinding, without the panic hook.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use shardgate_api::{Error, Result, work};
use shardgate_regex::oniguruma::SearchError;

const MAX_STEPS: usize = 8_000_000;
const MAX_BYTES: usize = 64 << 20;

/// Half of a thread's stack.
const MAX_STACK: usize = 1 << 20;

/// The memory of an array item and of an object field, in bytes.
pub(super) const ITEM_BYTES: usize = 48;
pub(super) const FIELD_BYTES: usize = 104;

thread_local! {
    static STEPS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<usize> = const { Cell::new(0) };
    static STACK_BASE: Cell<usize> = const { Cell::new(0) };
}

struct Exceeded(String);

pub(super) fn metered<T>(run: impl FnOnce() -> Result<T>) -> Result<T> {
    STEPS.set(MAX_STEPS);
    BYTES.set(MAX_BYTES);
    STACK_BASE.set(stack_pointer());
    let outcome = catch_unwind(AssertUnwindSafe(run));
    work::spend(MAX_STEPS - STEPS.get());
    work::spend_on_bytes(MAX_BYTES - BYTES.get());
    outcome.unwrap_or_else(|cause| match cause.downcast::<Exceeded>() {
        Ok(exceeded) => Err(Error::reject(exceeded.0)),
        // Some inputs make jaq panic. A run has no side effects, so only this record is rejected.
        Err(_) => Err(Error::reject("the interpreter crashed on this record")),
    })
}

pub(super) fn step() {
    steps(1);
    if stack_pointer().abs_diff(STACK_BASE.get()) > MAX_STACK {
        stop("it recurses too deeply, or has a list literal that is too long");
    }
}

pub(super) fn steps(count: usize) {
    let left = STEPS.get().checked_sub(count);
    STEPS.set(left.unwrap_or(0));
    if left.is_none() {
        stop("it takes more than 8 million steps");
    }
}

/// Runs a regex search with the steps that the run has left.
pub(super) fn search<T>(search: impl FnOnce(&mut usize) -> Result<T, SearchError>) -> T {
    let mut left = STEPS.get();
    let found = search(&mut left);
    STEPS.set(left);
    found.unwrap_or_else(|error| match error {
        SearchError::OutOfSteps => {
            stop("it takes more than 8 million steps, in a regular expression")
        }
        SearchError::Unsupported(what) => {
            stop(format!("in a regular expression, {what} is not supported"))
        }
    })
}

/// Charges for scanning `bytes` bytes of text.
pub(super) fn scan(bytes: usize) {
    steps(bytes / 64);
}

/// Charges for memory until the end of the run, even if it is freed earlier.
pub(super) fn allocate(bytes: usize) {
    borrow(bytes);
    BYTES.set(BYTES.get() - bytes);
}

/// Checks that a short-lived allocation fits, without charging for it.
pub(super) fn borrow(bytes: usize) {
    if bytes > BYTES.get() {
        stop("it builds more than 64MiB of values");
    }
}

/// Ends the run, and rejects its record.
pub(super) fn stop(reason: impl Into<String>) -> ! {
    resume_unwind(Box::new(Exceeded(reason.into())))
}

fn stack_pointer() -> usize {
    let marker = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}
