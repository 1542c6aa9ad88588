//! Limits the steps and the memory of one run of the validator.
//!
//! The validator cannot be interrupted, and `not` or `anyOf` would treat an error as an ordinary
//! mismatch. So a run that exceeds its budget is stopped by unwinding, without the panic hook.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use serde_json::Value;
use shardgate_api::work;

pub(super) const MAX_STEPS: usize = 16_000_000;

/// The most memory that the validator may use to say which rule a record breaks.
const MAX_EXPLANATION_BYTES: usize = 16 << 20;

/// Reading this many bytes of text counts as one step.
const BYTES_PER_STEP: usize = 32;

/// The costs that depend on the schema and the record.
#[derive(Clone, Copy, Default)]
pub(super) struct Costs {
    /// The steps for every [`BYTES_PER_STEP`] bytes of a field name, which `patternProperties` may
    /// search.
    pub name_steps: usize,
    /// The maximum memory of one error. `None` for a run that builds no errors.
    pub error_bytes: Option<usize>,
}

thread_local! {
    static STEPS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<usize> = const { Cell::new(0) };
    static COSTS: Cell<Costs> = const { Cell::new(Costs { name_steps: 0, error_bytes: None }) };
}

pub(super) struct Exceeded;

pub(super) fn limited<T>(costs: Costs, run: impl FnOnce() -> T) -> Result<T, Exceeded> {
    STEPS.set(MAX_STEPS);
    BYTES.set(MAX_EXPLANATION_BYTES);
    COSTS.set(costs);
    let outcome = catch_unwind(AssertUnwindSafe(run));
    work::spend(MAX_STEPS - STEPS.get());
    outcome.map_err(|cause| if cause.is::<Exceeded>() { Exceeded } else { resume_unwind(cause) })
}

pub(super) fn stop() -> ! {
    resume_unwind(Box::new(Exceeded))
}

pub(super) fn steps(count: usize) {
    STEPS.set(STEPS.get().checked_sub(count).unwrap_or_else(|| stop()));
}

/// Runs `search` with the remaining steps, and stops the run if the search fails.
pub(super) fn search<T, E>(search: impl FnOnce(&mut usize) -> Result<T, E>) -> T {
    let mut left = STEPS.get();
    let found = search(&mut left);
    STEPS.set(left);
    found.unwrap_or_else(|_| stop())
}

/// The steps that it takes to read `text` once.
pub(super) fn scan_steps(text: &str) -> usize {
    1 + text.len() / BYTES_PER_STEP
}

/// Charges for a field name. An error about unexpected fields holds a copy of the name.
pub(super) fn name(name: &str) {
    steps(1 + name.len().saturating_mul(1 + COSTS.get().name_steps) / BYTES_PER_STEP);
    explanation(size_of::<String>() + name.len());
}

pub(super) fn error() {
    explanation(COSTS.get().error_bytes.unwrap_or(0));
}

/// Charges for memory that errors may hold.
pub(super) fn explanation(bytes: usize) {
    if COSTS.get().error_bytes.is_some() {
        BYTES.set(BYTES.get().checked_sub(bytes).unwrap_or_else(|| stop()));
    }
}

/// Estimates the memory of a copy of `value`.
pub(super) fn size(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size).sum(),
            Value::Object(fields) => {
                fields.iter().map(|(name, field)| 48 + name.len() + size(field)).sum()
            }
            _ => 0,
        }
}

/// Charges for traversing all of `value`.
pub(super) fn walk(value: &Value) {
    steps(size(value) / BYTES_PER_STEP);
}
