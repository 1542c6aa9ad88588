//! A sink for an in-memory server, with faults that `check_sink_faults` must find.

use std::collections::BTreeMap;
use std::sync::Mutex;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::batching::{Answer, BatchClient, Batcher, Item, Limits};
use shardgate_api::config::ConfigError;
use shardgate_api::*;

use crate::{Fault, check_sink_faults, json};

/// For each fault of the sink: what its server has stored, and what it does to the next request.
static SERVERS: Mutex<BTreeMap<String, (String, Option<Fault>)>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Deserialize, JsonSchema)]
struct Network {
    fault: String,
}

impl SinkConfig for Network {
    const TYPE: &'static str = "network";

    fn build(self, _: &Context) -> Result<impl Sink, ConfigError> {
        Ok(self)
    }
}

#[async_trait]
impl Sink for Network {
    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Batcher::new(self.clone(), &Context::new("a", "b").metrics())))
    }
}

#[async_trait]
impl BatchClient for Network {
    type Payload = Bytes;

    async fn limits(&mut self) -> Result<Limits> {
        let mut limits = Limits::default();
        limits.max_key_bytes = if self.fault == "reorders" { usize::MAX } else { 0 };
        Ok(limits)
    }

    fn encode(&mut self, record: &Record) -> Result<Item<Bytes>, String> {
        Ok(Item::new(1, record.value.clone().unwrap()).ordered_by(record.key.clone()))
    }

    async fn send(&self, values: &[&Bytes]) -> Result<Answer> {
        let mut servers = SERVERS.lock().unwrap();
        let (stored, fault) = servers.entry(self.fault.clone()).or_default();
        let failed = match (fault.take(), &*self.fault) {
            (Some(Fault::Throttling), "gives up") => return Err(Error::retry("busy")),
            (Some(Fault::Throttling), _) => return Ok(Answer::Throttled("busy".into(), None)),
            (Some(Fault::PartialFailure), "rejects") => Some(Answer::Refused("failed".into())),
            (Some(Fault::PartialFailure), _) => Some(Answer::Failed("failed".into())),
            (None, _) => None,
        };
        let skipped = usize::from(failed.is_some());
        stored.extend(values[skipped..].iter().map(|value| String::from_utf8_lossy(value)));
        Ok(Answer::Items(
            failed.into_iter().chain(vec![Answer::Accepted; values.len() - skipped]).collect(),
        ))
    }
}

#[test]
fn a_sink_that_mishandles_throttling_or_a_partial_failure_fails() {
    let check = |fault: &str| {
        let visible = || SERVERS.lock().unwrap().entry(fault.into()).or_default().0.clone();
        let inject = |next| {
            SERVERS.lock().unwrap().entry(fault.into()).or_default().1 = Some(next);
        };
        let section = json!({ "type": "network", "fault": fault });
        check_sink_faults(&Registry::default().sink::<Network>(), section, visible, inject)
    };
    super::assert_found(
        check,
        &[
            ("gives up", "Retry in place"),
            ("rejects", "no dead letter"),
            ("reorders", "after a later one"),
        ],
    );
}
