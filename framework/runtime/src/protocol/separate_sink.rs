//! Calls to a sink that does not hold the checkpoints. The parent module decides their order.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use shardgate_api::{
    AnySink, DeadLetter, Error, Record, Rejected, Result, Sink, Transaction, Writer, WriterId,
    Written,
};
use tracing::warn;

use crate::transform::dead_letter;

/// With this many bytes of dead letters, the task commits without waiting for the interval.
pub(crate) const DEAD_LETTER_BYTES: usize = 4 << 20;

pub(super) struct SeparateSink {
    pub sink: Arc<dyn Sink>,
    pub id: WriterId,
    pub writer: Box<dyn Writer>,
    /// They wait here, so that the store's transaction is not open while the sink fills or uploads.
    dead_letters: Vec<DeadLetter>,
    dead_letter_bytes: usize,
}

impl SeparateSink {
    pub(super) async fn open(
        sink: &Arc<dyn Sink>,
        id: WriterId,
        states: &BTreeMap<u32, Value>,
    ) -> Result<Self> {
        let mut writer = sink.open(id).await?;
        writer.restore(states).await?;
        Ok(Self {
            sink: Arc::clone(sink),
            id,
            writer,
            dead_letters: Vec::new(),
            dead_letter_bytes: 0,
        })
    }

    /// Returns the rejected records with their indexes. Without `keeps_dead_letters`, it stops at the first.
    pub(super) async fn write(
        &mut self,
        records: &[Record],
        keeps_dead_letters: bool,
    ) -> Result<Vec<(usize, Rejected)>> {
        let (mut rejected, mut next) = (Vec::new(), 0);
        while next < records.len() && (keeps_dead_letters || rejected.is_empty()) {
            let (index, reason) = match self.writer.write(&records[next..]).await? {
                Written::All => break,
                Written::Until(index, reason) if index < records.len() - next => {
                    (next + index, reason)
                }
                _ => {
                    return Err(Error::fail(
                        "the sink has rejected a record that it was not given",
                    ));
                }
            };
            rejected.push((index, Rejected::new(records[index].clone(), reason)));
            next = index + 1;
        }
        Ok(rejected)
    }

    pub(super) fn hold_dead_letters(&mut self, letters: Vec<DeadLetter>) {
        for mut letter in letters {
            dead_letter::detach(&mut letter);
            self.dead_letter_bytes += dead_letter::memory(&letter);
            self.dead_letters.push(letter);
        }
    }

    /// Adds the waiting dead letters to the store's transaction.
    pub(super) async fn release_dead_letters(
        &mut self,
        transaction: &mut dyn Transaction,
    ) -> Result<()> {
        if self.dead_letters.is_empty() {
            return Ok(());
        }
        self.dead_letter_bytes = 0;
        transaction.set_aside(std::mem::take(&mut self.dead_letters)).await
    }

    pub(super) fn wants_commit(&self) -> bool {
        self.dead_letter_bytes >= DEAD_LETTER_BYTES || self.writer.wants_commit()
    }
}

/// Makes committed output visible.
pub(crate) async fn publish(sink: &AnySink, tokens: &[Value]) -> Result<()> {
    match sink {
        _ if tokens.is_empty() => Ok(()),
        AnySink::Separate(sink) => sink.publish(tokens).await,
        AnySink::Transactional(_) => Err(Error::fail(
            "the former sink has committed output that it has not published yet. Run the pipeline \
             with that sink once, or reset its offsets",
        )),
    }
}

/// Deletes the hidden output of earlier writers. Readers never see that output, so a failure is only logged.
pub(super) async fn discard_before(sink: &dyn Sink, id: WriterId) {
    if let Err(error) = sink.discard_before(id).await {
        warn!(%error, "cannot delete what earlier runs have left unfinished");
    }
}
