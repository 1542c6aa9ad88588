//! Runs a pipeline: any source into any transactional sink, exactly once and in order.
//!
//! To check the guarantees, read three files that do no I/O: `cycle` (what a commit holds),
//! `lineage` (when a split may be read) and `stored` (the format). `task` drives them,
//! `generation` changes a pipeline safely, and `pipeline` is the one recovery path.

mod backoff;
mod cycle;
mod discovery;
mod generation;
mod hold;
mod lag;
mod lane;
mod lineage;
mod pipeline;
mod repeats;
mod snapshot;
mod status;
mod stored;
mod task;

pub use hold::Memory;
pub use pipeline::Pipeline;
pub use status::{Status, TaskState};
