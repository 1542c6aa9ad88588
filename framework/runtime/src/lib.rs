//! Runs a pipeline: any source into any sink, in order, and exactly once where the sink allows.
//!
//! Start with `protocol/mod.rs`, which explains and implements exactly-once delivery.
//!
//! | Module | Job |
//! |---|---|
//! | `protocol` | Recovery and commits, the order of splits, and safe changes to a pipeline |
//! | `task` | Runs a task: reads its splits, buffers their output, and drives the protocol |
//! | `transform` | Runs records through the transforms, and makes dead letters |
//! | `state` | The transforms' state: in memory, loading it, and deleting it |
//! | `checkpoint` | The stored format, and loading it |
//! | `admin` | What operators run: offset edits, replays of dead letters, rereading for `verify`, tests of transforms |
//! | `status` | Task status, lag and metrics |
//! | `deadlines` | A deadline for every call to a sink or a store |
//!
//! Only the worker uses this crate. Its API can change in any release.

mod admin;
mod backoff;
mod checkpoint;
mod deadlines;
mod pipeline;
mod protocol;
mod state;
mod status;
mod task;
mod transform;

pub use admin::dlq_replay::{
    DeadLetterFilter, DeadLetterState, Letters, ReplayEvent, ReplayOptions, Replayed, origin_of,
};
pub use admin::offsets::{Edit, Offset, Place};
pub use admin::reread::{Committed, CommittedEntries, Reread, RereadEvent, TimeRange};
pub use admin::split_status::{Activity, SplitStatus};
pub use admin::transform_test::TransformTest;
pub use backoff::Backoff;
#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub use checkpoint::property_tests as properties;
pub use pipeline::Pipeline;
pub use protocol::generation::StillWanted;
pub use protocol::history::{History, NoHistory, Past};
pub use status::dead_letters::{DeadLetterCounts, ReasonCount};
pub use status::memory_formula::{PipelineMemory, worker_memory};
pub use status::task::{FailedRecord, TaskState, TaskStatus, record_gauges, register_metrics};
pub use task::buffer::Memory;
pub use task::runner::Runner;
pub use transform::step::{Condition, Step};
