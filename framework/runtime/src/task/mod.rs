//! Runs the tasks of a pipeline.
//!
//! ```text
//! discovery -> split_reader -> bundler -> buffer -> writer -> protocol
//!              (one of each per split)
//! ```
//!
//! `runner` starts one `attempt` after another. Each attempt owns all of the parts above.

mod attempt;
pub(crate) mod buffer;
mod bundler;
mod commit_notifier;
mod context;
mod discovery;
pub(crate) mod runner;
mod split_reader;
mod writer;
