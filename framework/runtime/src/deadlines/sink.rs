//! Deadlines for a sink that does not hold the checkpoints, and for its writers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::Value;
use shardgate_api::{
    Checklist, Delivery, Need, Record, Result, Sink, WriteSize, Writer, WriterId, Written,
    async_trait,
};

use super::{Timed, note_unfinished_check};

#[async_trait]
impl Sink for Timed<Arc<dyn Sink>> {
    async fn open(&self, id: WriterId) -> Result<Box<dyn Writer>> {
        let writer = self.limits.run("opening the sink", self.inner.open(id)).await?;
        Ok(Box::new(Timed::new(writer, &self.limits)))
    }

    fn delivery(&self) -> Delivery {
        self.inner.delivery()
    }

    fn delivery_details(&self) -> Option<String> {
        self.inner.delivery_details()
    }

    fn needs_identity(&self) -> bool {
        self.inner.needs_identity()
    }

    fn replaces_by_key(&self) -> bool {
        self.inner.replaces_by_key()
    }

    fn default_commit_interval(&self) -> Duration {
        self.inner.default_commit_interval()
    }

    async fn publish(&self, tokens: &[Value]) -> Result<()> {
        self.limits.run("publishing the sink's output", self.inner.publish(tokens)).await
    }

    async fn discard_before(&self, id: WriterId) -> Result<()> {
        self.limits.run("deleting unfinished output", self.inner.discard_before(id)).await
    }

    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        self.limits.run("looking up the sink's keys", self.inner.replaced_keys(records)).await
    }

    fn task_memory(&self) -> usize {
        self.inner.task_memory()
    }

    async fn check(&self, list: &mut Checklist) {
        let outcome = self.limits.run("the sink's check", self.inner.check(list).map(Ok)).await;
        note_unfinished_check(list, outcome);
    }

    fn needs(&self) -> Vec<Need> {
        self.inner.needs()
    }
}

#[async_trait]
impl Writer for Timed<Box<dyn Writer>> {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        self.limits.run("a write to the sink", self.inner.write(records)).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.limits.run("a flush of the sink", self.inner.flush()).await
    }

    async fn prepare(&mut self) -> Result<Vec<Value>> {
        self.limits.run("preparing the sink's output", self.inner.prepare()).await
    }

    fn state(&self) -> Option<Value> {
        self.inner.state()
    }

    async fn restore(&mut self, states: &BTreeMap<u32, Value>) -> Result<()> {
        self.limits.run("opening the sink", self.inner.restore(states)).await
    }

    fn write_size(&self) -> WriteSize {
        self.inner.write_size()
    }

    fn wants_commit(&self) -> bool {
        self.inner.wants_commit()
    }
}
