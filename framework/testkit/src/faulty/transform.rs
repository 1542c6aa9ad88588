//! An in-memory transform with faults that its suite must find.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::*;

use crate::{check_transform, json};

/// Emits how many records came within a minute.
#[derive(Deserialize, JsonSchema)]
struct Count {
    fault: String,
    #[serde(skip)]
    seen: AtomicU8,
}

impl TransformConfig for Count {
    const TYPE: &'static str = "count";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

impl Transform for Count {
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        match (&record.value, &*self.fault) {
            (None, "panics") => panic!("no value"),
            (None, "fails on a tombstone") => return Err(Error::fail("no value")),
            _ => {}
        }
        let stored = scope.get("count").map_or(0, |(count, _)| count[0]);
        let count =
            if self.fault == "counts in itself" { self.seen.fetch_add(1, SeqCst) } else { stored };
        scope.put(
            "count",
            &[count + 1],
            Some(scope.timer(Clock::Wall, Duration::from_secs(60))),
        )?;
        Ok(Verdict::Drop)
    }

    fn is_stateful(&self) -> bool {
        self.fault != "hides its state"
    }

    fn on_timer(&self, key: &str, scope: &mut dyn Scope) -> Result<()> {
        let count = scope.get(key).map(|(count, _)| Bytes::copy_from_slice(count).into());
        scope.remove(key);
        scope.emit(Record::new(None, count))
    }

    fn drain(&self, key: &str, scope: &mut dyn Scope) -> Result<()> {
        if self.fault == "does not drain" { Ok(()) } else { self.on_timer(key, scope) }
    }
}

#[test]
fn a_faulty_transform_is_told_its_fault() {
    let check = |fault: &str| {
        let samples = vec![Record::new(None, Some(Bytes::from("{}"))); 3];
        check_transform(
            &Registry::default().transform::<Count>(),
            json!({ "type": "count", "fault": fault }),
            &samples,
        )
    };
    super::assert_found(
        check,
        &[
            ("counts in itself", "Keep nothing in `self`"),
            ("hides its state", "`is_stateful`"),
            ("does not drain", "Both children of a split get a copy"),
            ("fails on a tombstone", "Return `Error::reject`"),
            ("panics", "`Transform::apply` panicked: no value"),
        ],
    );
}
