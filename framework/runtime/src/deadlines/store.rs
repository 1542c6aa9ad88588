//! Deadlines for a checkpoint store, its transactions and its reader of dead letters.
//!
//! A claim's log is not wrapped. It waits for new entries, so its silence is no failure. Each log
//! puts a deadline on its own requests instead.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use shardgate_api::{
    Checklist, CheckpointStore, Claim, DeadLetter, Entry, Holder, LetterPlace, LetterReader, Need,
    Offered, Record, Rejected, Result, StoredLetter, Transaction, TransactionalSink, async_trait,
};
use tokio::time::timeout;

use super::{Timed, note_unfinished_check};

/// Closing only saves others some waiting, because the next claim aborts whatever stays open.
const CLOSE_DEADLINE: Duration = Duration::from_secs(5);

#[async_trait]
impl<S: CheckpointStore + ?Sized> CheckpointStore for Timed<Arc<S>> {
    async fn set_up(&self) -> Result<()> {
        self.limits.run("setting up the checkpoint store", self.inner.set_up()).await
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let claim = self.inner.claim(holder);
        let mut claim = self.limits.run("a claim in the checkpoint store", claim).await?;
        claim.transaction = Box::new(Timed::new(claim.transaction, &self.limits));
        Ok(claim)
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.limits.run("fencing an earlier writer", self.inner.fence(holder)).await
    }

    fn letter_place(&self) -> Option<LetterPlace> {
        self.inner.letter_place()
    }

    fn fencing_scope(&self) -> String {
        self.inner.fencing_scope()
    }

    fn location(&self) -> String {
        self.inner.location()
    }

    async fn exists(&self) -> Result<bool> {
        self.limits.run("looking for the checkpoint store", self.inner.exists()).await
    }

    async fn mark_running(&self) -> Result<Box<dyn Send + Sync>> {
        self.limits.run("marking the task as running", self.inner.mark_running()).await
    }

    async fn has_running_task(&self) -> Result<bool> {
        self.limits.run("looking for running tasks", self.inner.has_running_task()).await
    }

    async fn letters(&self) -> Result<Box<dyn LetterReader>> {
        let reader = self.limits.run("opening the dead letters", self.inner.letters()).await?;
        Ok(Box::new(Timed::new(reader, &self.limits)))
    }

    async fn check(&self, list: &mut Checklist) {
        let outcome = self.limits.run("the store's check", self.inner.check(list).map(Ok)).await;
        note_unfinished_check(list, outcome);
    }

    fn needs(&self) -> Vec<Need> {
        self.inner.needs()
    }
}

#[async_trait]
impl TransactionalSink for Timed<Arc<dyn TransactionalSink>> {
    fn default_commit_interval(&self) -> Duration {
        self.inner.default_commit_interval()
    }

    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        self.limits.run("preparing a topic", self.inner.topic_for(labels)).await
    }

    fn is_restored_as_a_whole(&self) -> bool {
        self.inner.is_restored_as_a_whole()
    }

    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        self.limits.run("finding the records' keys", self.inner.replaced_keys(records)).await
    }
}

#[async_trait]
impl Transaction for Timed<Box<dyn Transaction>> {
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        self.limits.run("a write to the sink", self.inner.write(records)).await
    }

    async fn offer(&mut self, records: Vec<Record>) -> Result<Offered> {
        self.limits.run("a write to the sink", self.inner.offer(records)).await
    }

    fn wants_commit(&self) -> bool {
        self.inner.wants_commit()
    }

    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        self.limits.run("a write of dead letters", self.inner.set_aside(letters)).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.limits.run("a flush of the transaction", self.inner.flush()).await
    }

    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()> {
        self.limits.run("a commit", self.inner.commit(checkpoint)).await
    }

    async fn close(self: Box<Self>) {
        let _ = timeout(CLOSE_DEADLINE, self.inner.close()).await;
    }
}

#[async_trait]
impl LetterReader for Timed<Box<dyn LetterReader>> {
    async fn next(&mut self) -> Result<Option<StoredLetter>> {
        self.limits.run("reading dead letters", self.inner.next()).await
    }
}
