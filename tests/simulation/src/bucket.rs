//! A model of a sink that does not hold the checkpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::json;
use shardgate_api::*;

use crate::oracle::{Item, is_refused, items};
use crate::process::Process;
use crate::scenario::{SinkKind, chance};

/// A task, an epoch and a number.
pub type Name = (u32, u64, u32);

#[derive(Default)]
pub struct Bucket {
    pub hidden: BTreeMap<Name, Vec<Item>>,
    published: BTreeSet<Name>,
}

pub struct ModelSink(pub Arc<Process>);

#[async_trait]
impl Sink for ModelSink {
    async fn open(&self, id: WriterId) -> Result<Box<dyn Writer>> {
        self.0.call("open a writer", |_| Ok(())).await?;
        Ok(Box::new(Uploader {
            process: Arc::clone(&self.0),
            name: (id.task, id.epoch, 0),
            unflushed: Vec::new(),
            spool: Vec::new(),
        }))
    }

    async fn publish(&self, tokens: &[Value]) -> Result<()> {
        for token in tokens {
            let name: Name = serde_json::from_value(token.clone()).map_err(Error::fail)?;
            self.0
                .call("publish", |state| {
                    state.report.judge(match state.bucket.hidden.remove(&name) {
                        Some(items) if state.bucket.published.insert(name) => {
                            state.oracle.published(&items)
                        }
                        Some(_) => Err(format!("G1: two objects had the name {name:?}")),
                        None if state.bucket.published.contains(&name) => Ok(()),
                        None => Err(format!("G6: the committed object {name:?} is gone")),
                    });
                    Ok(())
                })
                .await?;
        }
        Ok(())
    }

    async fn discard_before(&self, id: WriterId) -> Result<()> {
        self.0
            .call("discard", |state| {
                state
                    .bucket
                    .hidden
                    .retain(|(task, epoch, _), _| *task != id.task || *epoch >= id.epoch);
                Ok(())
            })
            .await
    }
}

struct Uploader {
    process: Arc<Process>,
    name: Name,
    unflushed: Vec<Record>,
    spool: Vec<Item>,
}

#[async_trait]
impl Writer for Uploader {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        let refused = records.iter().position(is_refused);
        self.unflushed.extend_from_slice(&records[..refused.unwrap_or(records.len())]);
        if chance(0.3) {
            self.flush().await?;
        }
        Ok(refused.map_or(Written::All, |index| Written::Until(index, "its fate".into())))
    }

    async fn flush(&mut self) -> Result<()> {
        let records = std::mem::take(&mut self.unflushed);
        self.spool.extend(records.iter().flat_map(items));
        if self.process.world.scenario.sink == SinkKind::Publishing || self.spool.is_empty() {
            return Ok(());
        }
        self.process
            .call("deliver", |state| {
                state.report.judge(state.oracle.delivered(&std::mem::take(&mut self.spool)));
                Ok(())
            })
            .await
    }

    async fn prepare(&mut self) -> Result<Vec<Value>> {
        let mut tokens = Vec::new();
        for parity in 0..2 {
            let object: Vec<_> = self.spool.extract_if(.., |item| item.key % 2 == parity).collect();
            if !object.is_empty() {
                self.name.2 += 1;
                self.process
                    .call("upload", |state| Ok(state.bucket.hidden.insert(self.name, object)))
                    .await?;
                tokens.push(json!(self.name));
            }
        }
        Ok(tokens)
    }

    fn wants_commit(&self) -> bool {
        self.spool.len() > 30
    }
}
