//! Moves the checkpoints of a pipeline's former name to its new name.
//!
//! G1: the former pipeline is halted first, by a generation that names its successor. No task runs
//! after such a generation, so the copy is of its last commits, and only one name ever goes on from
//! them. The copy is committed with the successor's generation. After a crash all of it is repeated.

use std::collections::BTreeMap;

use shardgate_api::{CheckpointLog, Error, LogEvent, Result};
use tracing::info;

use crate::checkpoint::format::{Phase, is_generation, skip};
use crate::checkpoint::loader::Checkpoints;
use crate::protocol::generation::{Change, StillWanted};
use crate::{Edit, Past, Pipeline};

/// New values by key. `None` deletes.
pub(crate) type Writes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

impl Pipeline {
    /// The committed checkpoints: its own, or those that it will take over when it first runs.
    pub(crate) async fn observe(&self) -> Result<Checkpoints> {
        let own = Checkpoints::observe(&*self.store).await?;
        if let Some(former) = self.former.as_ref().filter(|_| !own.is_in_use()) {
            // After a takeover, the former name's checkpoints are out of date.
            let theirs = Checkpoints::observe(&*former.store).await?;
            if theirs.is_in_use() {
                return Ok(theirs);
            }
        }
        Ok(own)
    }

    /// Whether it has checkpoints that no other name has taken over.
    pub(crate) async fn is_in_use(&self) -> Result<bool> {
        Ok(Checkpoints::observe(&*self.store).await?.is_in_use())
    }

    /// Fails unless this pipeline may take over from `former`, whose checkpoints are `checkpoints`.
    pub(crate) async fn check_former(
        &self,
        former: &Self,
        past: &Past,
        checkpoints: &Checkpoints,
    ) -> Result<()> {
        let old = &former.name;
        let cause = match checkpoints.newest().map(|(.., newest)| &newest.renamed_to) {
            None => format!(
                "it has no checkpoints in this pipeline's store. Check the name, and keep the store \
                 as `{old}` had it. If this pipeline is new, remove the key"
            ),
            Some(Some(other)) if *other != self.name => {
                format!("it was already renamed to `{other}`. Name that pipeline instead")
            }
            _ if self.history.runs_beside(old) => {
                return Err(Error::retry(format!(
                    "`renamed_from` names `{old}`, but it is still set to run. Remove or stop it"
                )));
            }
            _ => {
                return former
                    .check_epochs(past, checkpoints)
                    .await
                    .map_err(|error| error.context(old));
            }
        };
        Err(Error::fail(format!("`renamed_from` names `{old}`, but {cause}")))
    }

    /// Halts `former` for good. Returns its checkpoints, and the writes that put them in place of those in `own`.
    pub(crate) async fn take_over(
        &self,
        former: &Self,
        own: &mut Change<'_>,
        still_wanted: &StillWanted,
    ) -> Result<(Checkpoints, Writes)> {
        let past = former.history.recall().await?;
        self.check_former(former, &past, &Checkpoints::observe(&*former.store).await?).await?;
        former.halt(&Edit::RenameTo(self.name.clone()), still_wanted).await?;

        let Change { log, checkpoints, .. } = Change::claim(former).await?;
        if !matches!(checkpoints.newest(), Some((_, Phase::Ready, newest)) if newest.renamed_to.as_ref() == Some(&self.name))
        {
            return Err(Error::retry("someone else has changed the former pipeline meanwhile"));
        }
        if !checkpoints.prepared.is_empty() {
            return Err(Error::retry(format!(
                "`{}` has committed output that cannot be published yet",
                former.name
            )));
        }
        let mut writes = read_all(log.replay()).await?;
        for key in read_all(own.log.replay()).await?.into_keys() {
            writes.entry(key).or_insert(None);
        }
        info!(
            from = former.name,
            splits = checkpoints.splits.len(),
            "taking over offsets and state"
        );
        Ok((checkpoints, writes))
    }
}

/// The live entries, but for generations, which each name has for itself.
async fn read_all(mut log: Box<dyn CheckpointLog>) -> Result<Writes> {
    let mut entries = Writes::new();
    while let LogEvent::Entry(entry) = log.next().await? {
        match entry.value {
            Some(value) if !is_generation(&entry.key) && skip(&entry.key, &value).is_none() => {
                entries.insert(entry.key, Some(value));
            }
            _ => {
                entries.remove(&entry.key);
            }
        }
    }
    Ok(entries)
}
