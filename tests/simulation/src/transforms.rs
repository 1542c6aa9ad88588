//! The real `dedupe` and `batch`, and two transforms whose output the oracle can foresee.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde_json::json;
use shardgate_api::*;
use shardgate_runtime::Step;

use crate::scenario::Transforms;
use crate::stream::{Fate, fate};

/// Added to the id of a record's double.
pub const DOUBLE: u32 = 41_000_000;

/// They keep nothing in themselves, so all runs share them.
pub fn steps(wanted: Transforms) -> Arc<[Step]> {
    static BUILT: Mutex<BTreeMap<Transforms, Arc<[Step]>>> = Mutex::new(BTreeMap::new());
    let build = || {
        let (registry, context) =
            (shardgate_transforms::register(Registry::default()), Context::new("a", "b"));
        let real = |keys| registry.build_transform(&keys, &context).expect("the keys are valid");
        let all: [(bool, (_, Box<dyn Transform>)); 4] = [
            (wanted.dedupes, real(json!({ "type": "dedupe", "by": ".", "ttl": "1d" }))),
            (wanted.sorts, ("sort", Box::new(Sort))),
            (wanted.counts, ("count", Box::new(Count))),
            (
                wanted.batches,
                real(
                    json!({ "type": "batch", "max_count": 3, "max_wait": "700ms", "format": "lines" }),
                ),
            ),
        ];
        let step = |(_, (kind, transform)): (_, (&'static str, _))| Step {
            kind,
            id: kind.into(),
            is_named: false,
            redacts: false,
            when: None,
            transform,
        };
        all.into_iter().filter(|(is_wanted, _)| *is_wanted).map(step).collect()
    };
    Arc::clone(BUILT.lock().unwrap().entry(wanted).or_insert_with(build))
}

fn text(part: &mut Option<Payload>) -> Result<String> {
    Ok(String::from_utf8_lossy(part.as_mut().ok_or(Error::fail("no part"))?.bytes()?).into())
}

struct Sort;

impl Transform for Sort {
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        let id: u32 = text(&mut record.value)?.parse().map_err(Error::fail)?;
        match fate(id) {
            Fate::TransformDrops => return Ok(Verdict::Drop),
            Fate::TransformRejects => return Err(Error::reject("its fate")),
            Fate::TransformDoubles => scope.emit(Record::new(
                record.key.clone(),
                Some(Bytes::from((id + DOUBLE).to_string()).into()),
            ))?,
            _ => {}
        }
        Ok(Verdict::Keep)
    }
}

struct Count;

impl Transform for Count {
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        let key = text(&mut record.key)?;
        let count = scope
            .get(&key)
            .map_or(0, |(count, _)| u32::from_le_bytes(count.try_into().unwrap_or_default()))
            + 1;
        scope.put(&key, &count.to_le_bytes(), None)?;
        record.value = Some(Bytes::from(format!("{} {count}", text(&mut record.value)?)).into());
        Ok(Verdict::Keep)
    }

    fn is_stateful(&self) -> bool {
        true
    }
}
