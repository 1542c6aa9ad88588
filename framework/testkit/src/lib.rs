//! Conformance suites for connector authors. Each is one call in a plain `#[test]`.
//!
//! A suite makes the connector from a section of a pipeline file, and calls it as a worker would on
//! its worst day: with crashes, cancelled calls, and an earlier instance that is still alive. A
//! [`Failure`] says what happened, what harm that does, and how to mend it.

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
use failure::unbuilt;
use marks::Marks;

/// Checks the source that `section` describes, whose splits hold `records` records in all.
///
/// Fill it first, and leave it unchanged meanwhile. It is read again from each record, so a few
/// dozen are enough.
pub fn check_source(registry: &Registry, section: Value, records: usize) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    source::check(&driver, &|| registry.build_source(&section, &context).map_err(unbuilt), records)
}

/// Checks the sink that `section` describes, against the delivery that it promises.
///
/// `visible` returns all that a reader of the destination can see, as text, in order. It needs no
/// parsing: each value is `{"id":NUMBER,"mark":"TEXT"}`, and the suite looks for the marks.
pub fn check_sink(
    registry: &Registry,
    section: Value,
    mut visible: impl FnMut() -> String,
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    let build = || registry.build_sink(&section, &context).map_err(unbuilt);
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
    driver.insist("CheckpointStore::set_up", || sink.set_up())?;
    let topic = driver.insist("TransactionalSink::topic_for", || sink.topic_for(&labels))?;
    marks.topic = topic.unwrap_or(marks.topic);
    let build = || match build()? {
        AnySink::Transactional(sink) => Ok(sink as _),
        AnySink::Separate(_) => unreachable!("a type is of one kind"),
    };
    store::check(&driver, &build, Some(marks))
}

/// Checks a store that takes no records. [`check_sink`] does all this for one that does.
pub fn check_store<S: CheckpointStore>(
    build: impl Fn(&Context) -> Result<S, ConfigError>,
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    store::check(&driver, &|| Ok(Arc::new(build(&context).map_err(unbuilt)?)), None)
}

/// Checks that a store notices when it is set back to a backup, as by a restore or a failover.
///
/// `back_up` copies what the store holds of the pipeline in its context, and `restore` puts that
/// copy in the store's place. Both are called while a task has the store open.
pub fn check_store_restore<S: CheckpointStore, B>(
    build: impl Fn(&Context) -> Result<S, ConfigError>,
    back_up: impl Fn(&Context) -> B,
    restore: impl Fn(&Context, B),
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    let build = || Ok(Arc::new(build(&context).map_err(unbuilt)?) as _);
    store::check_restore(&driver, &build, || back_up(&context), |backup| restore(&context, backup))
}

/// The same as [`check_store_restore`], for a sink that holds the checkpoints.
pub fn check_sink_restore<B>(
    registry: &Registry,
    section: Value,
    back_up: impl Fn(&Context) -> B,
    restore: impl Fn(&Context, B),
) -> Result<(), Failure> {
    let (driver, context) = (Driver::new(), context());
    let _inside = driver.enter();
    let build = || match registry.build_sink(&section, &context).map_err(unbuilt)? {
        AnySink::Transactional(sink) => Ok(sink as _),
        AnySink::Separate(_) => {
            failure::fail("this sink holds no checkpoints", "Only `check_sink` applies to it.")
        }
    };
    store::check_restore(&driver, &build, || back_up(&context), |backup| restore(&context, backup))
}

/// Checks the transform that `section` describes, on these records of one split. One without a
/// timestamp comes a second after the last. What the output should be is for your own tests.
pub fn check_transform(
    registry: &Registry,
    section: Value,
    samples: &[Record],
) -> Result<(), Failure> {
    let context = context();
    transform::check(
        &|| Ok(registry.build_transform(&section, &context).map_err(unbuilt)?.1),
        samples,
    )
}

/// Each run has a pipeline of its own, so that it finds nothing of an earlier one.
fn context() -> Context {
    let mut context = Context::new("testkit", format!("run-{:08x}", fastrand::u32(..)));
    context.label_names = &["stream", "split"];
    context
}
