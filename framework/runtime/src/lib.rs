//! Runs a pipeline: any source into any sink, in order, and exactly once where the sink allows.
//!
//! To check the guarantees, read the files that do no I/O: `cycle` (what a commit holds), `lineage`
//! (when a split may be read), `chain` (what a record does to output and state), `heritage` (when
//! a parent's state may go) and `stored` (the format). `task` drives them, `destination` orders the
//! steps of a commit, `generation` changes a pipeline safely, and `runner` is the one recovery path.
//!
//! Only the worker uses this crate. Nothing in it is promised to others.

mod backoff;
mod cells;
mod chain;
mod conveyor;
mod cores;
mod cycle;
mod deadlines;
mod destination;
mod discovery;
mod generation;
mod herald;
mod heritage;
mod history;
mod hold;
mod lag;
mod lane;
mod letters;
mod lineage;
mod memory_need;
mod moves;
mod offsets;
mod output;
mod pipeline;
mod recall;
mod rehearsal;
mod rejections;
mod rename;
mod repeats;
mod replay;
mod runner;
mod snapshot;
mod standing;
mod starts;
mod state;
mod state_loader;
mod status;
mod step;
mod stored;
mod task;

#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod properties;

pub use backoff::Backoff;
pub use generation::StillWanted;
pub use history::{History, NoHistory, Past};
pub use hold::Memory;
pub use memory_need::{PipelineMemory, worker_memory};
pub use offsets::{Edit, Offset, Place};
pub use pipeline::Pipeline;
pub use rehearsal::TransformTest;
pub use replay::{DeadLetterState, Letters, ReplayEvent, ReplayOptions, Replayed, origin_of};
pub use runner::Runner;
pub use standing::{Activity, SplitStatus};
pub use status::{FailedRecord, TaskState, TaskStatus, record_gauges, register_metrics};
pub use step::{Condition, Step};
