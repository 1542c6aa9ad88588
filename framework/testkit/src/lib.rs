//! Conformance suites for connector authors. Each suite is one call in a plain `#[test]`.
//!
//! A suite builds the connector from a section of a pipeline file. It then calls the connector as a
//! worker does during failures: with crashes, with cancelled calls, and while an earlier instance
//! is still alive. A [`Failure`] says what happened, why that is harmful, and how to fix it.

#![warn(missing_docs)]

mod driver;
mod failure;
#[cfg(test)]
mod faulty;
mod marks;
mod sink;
mod source;
mod store;
mod transform;

use std::sync::Arc;

use shardgate_api::config::ConfigError;
use shardgate_api::{AnySink, CheckpointStore, Context, Record, Registry, Value};

pub use failure::Failure;
pub use serde_json::json;

use driver::Driver;
use failure::build_failure;
use marks::Marks;

/// Checks the source that `section` describes. `records` is the total number of records in its
/// splits.
///
/// Fill the source first, and do not change it during the check. The suite resumes from every
/// record, so a few dozen records are enough.
pub fn check_source(registry: &Registry, section: Value, records: usize) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    source::check(
        &driver,
        &|| registry.build_source(&section, &context).map_err(build_failure),
        records,
    )
}

/// Checks that the sink that `section` describes keeps its delivery guarantee.
///
/// `visible` must return everything that a reader of the destination can see, as text and in order.
/// The text needs no particular format. Each value is `{"id":NUMBER,"mark":"TEXT"}`, and the suite
/// only searches for the marks.
pub fn check_sink(
    registry: &Registry,
    section: Value,
    mut visible: impl FnMut() -> String,
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    let build = || registry.build_sink(&section, &context).map_err(build_failure);
    let first = build()?;
    let mut marks = Marks::new(&mut visible, first.delivery());
    let AnySink::Transactional(sink) = first else {
        let build = || match build()? {
            AnySink::Separate(sink) => Ok(sink),
            AnySink::Transactional(_) => unreachable!("a type is of one kind"),
        };
        return sink::check(&driver, &build, marks);
    };
    let labels = [("stream", marks::STREAM.to_owned()), ("split", "0".to_owned())];
    driver.call_with_retries("CheckpointStore::set_up", || sink.set_up())?;
    let topic =
        driver.call_with_retries("TransactionalSink::topic_for", || sink.topic_for(&labels))?;
    marks.topic = topic.unwrap_or(marks.topic);
    let build = || match build()? {
        AnySink::Transactional(sink) => Ok(sink as _),
        AnySink::Separate(_) => unreachable!("a type is of one kind"),
    };
    store::check(&driver, &build, Some(marks))
}

/// What a test's server should do to its next requests. See [`check_sink_faults`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Refuse the next few requests as the destination does when it is overloaded.
    Throttling,
    /// Store only some records of the next few requests, not including the first, and report a transient
    /// failure for the others. If the destination has no results for single records, store the first
    /// half and report a failure of the request.
    PartialFailure,
}

/// Checks that a network sink retries in place, loses nothing and keeps each key's order when its
/// destination throttles or fails in part.
///
/// `inject` must make the test's server show a fault. The other arguments are those of [`check_sink`].
pub fn check_sink_faults(
    registry: &Registry,
    section: Value,
    mut visible: impl FnMut() -> String,
    mut inject: impl FnMut(Fault),
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    let build = || match registry.build_sink(&section, &context).map_err(build_failure)? {
        AnySink::Separate(sink) => Ok(sink),
        AnySink::Transactional(_) => {
            failure::fail("this sink has transactions", "Only `check_sink` applies to it.")
        }
    };
    let marks = Marks::new(&mut visible, build()?.delivery());
    sink::check_faults(&driver, &build, marks, &mut inject)
}

/// Checks a checkpoint store that takes no records. For a transactional sink, [`check_sink`]
/// includes these checks.
pub fn check_store<S: CheckpointStore>(
    build: impl Fn(&Context) -> Result<S, ConfigError>,
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    store::check(&driver, &|| Ok(Arc::new(build(&context).map_err(build_failure)?)), None)
}

/// Checks that a store notices when it goes back in time, as in a restore or a failover.
///
/// `back_up` copies the store's data for the pipeline in its context. `restore` replaces the
/// store's data with that copy. Both are called while a task has the store open.
pub fn check_store_restore<S: CheckpointStore, B>(
    build: impl Fn(&Context) -> Result<S, ConfigError>,
    back_up: impl Fn(&Context) -> B,
    restore: impl Fn(&Context, B),
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    let build = || Ok(Arc::new(build(&context).map_err(build_failure)?) as _);
    store::check_restore(&driver, &build, || back_up(&context), |backup| restore(&context, backup))
}

/// Like [`check_store_restore`], for a sink that also stores the checkpoints.
pub fn check_sink_restore<B>(
    registry: &Registry,
    section: Value,
    back_up: impl Fn(&Context) -> B,
    restore: impl Fn(&Context, B),
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    let build = || match registry.build_sink(&section, &context).map_err(build_failure)? {
        AnySink::Transactional(sink) => Ok(sink as _),
        AnySink::Separate(_) => {
            failure::fail("this sink holds no checkpoints", "Only `check_sink` applies to it.")
        }
    };
    store::check_restore(&driver, &build, || back_up(&context), |backup| restore(&context, backup))
}

/// Checks the transform that `section` describes, with `samples` as the records of one split.
///
/// A sample without a timestamp arrives one second after the previous sample. The suite checks that
/// crashes do not change the output. Check that the output is correct in your own tests.
pub fn check_transform(
    registry: &Registry,
    section: Value,
    samples: &[Record],
) -> Result<(), Failure> {
    let context = context();
    transform::check(
        &|| Ok(registry.build_transform(&section, &context).map_err(build_failure)?.1),
        samples,
    )
}

/// Each run gets a new pipeline name, so that it finds no data from an earlier run.
fn context() -> Context {
    let mut context = Context::new("testkit", format!("run-{:08x}", fastrand::u32(..)));
    context.label_names = &["stream", "split"];
    context
}
