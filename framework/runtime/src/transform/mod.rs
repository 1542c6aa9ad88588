//! Runs records through the transforms, and turns rejected records into dead letters.

mod arena;
pub(crate) mod chain;
pub(crate) mod dead_letter;
pub(crate) mod error_rate;
pub(crate) mod identity;
pub(crate) mod output;
pub(crate) mod scheduler;
pub(crate) mod step;
