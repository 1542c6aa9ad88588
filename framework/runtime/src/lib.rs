//! Runs a pipeline: any source into any transactional sink, exactly once and in order.
//!
//! To check the guarantees, read the files that do no I/O: `cycle` (what a commit holds), `lineage`
//! (when a split may be read), `chain` (what a record does to output and state), `heritage` (when
//! a parent's state may go) and `stored` (the format). `task` drives them, `generation` changes a
//! pipeline safely, and `pipeline` is the one recovery path.

mod backoff;
mod chain;
mod conveyor;
mod cycle;
mod discovery;
mod generation;
mod heritage;
mod hold;
mod lag;
mod lane;
mod letters;
mod lineage;
mod output;
mod pipeline;
mod recall;
mod rehearsal;
mod rejections;
mod repeats;
mod snapshot;
mod state;
mod status;
mod step;
mod stored;
mod task;

pub use hold::Memory;
pub use pipeline::Pipeline;
pub use rehearsal::Rehearsal;
pub use status::{Status, TaskState};
pub use step::{Condition, Step};
