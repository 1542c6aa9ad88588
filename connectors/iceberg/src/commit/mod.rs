//! Adds prepared files to their table, exactly once.
//!
//! Each commit of a task has a random id. The request that adds its snapshot also records that id in a
//! table property, the pipeline's [`Marker`](marker::Marker). The request succeeds only if the table's
//! current snapshot is still the one with which the marker was read. So:
//!
//! - An attempt is made only if the marker lacks the id, and no attempt can succeed after another has.
//!   That covers a lost reply, a request that arrives late, and two workers that publish at once.
//! - Expiring snapshots and rewriting files leave properties alone, so they cannot hide a commit.
//! - The marker counts each task's commits, and keeps only the latest ids. A task prepares a commit only
//!   after its previous one is published. So a token that is older than those ids was published.

mod avro;
pub(crate) mod expiry;
pub(crate) mod manifest;
pub(crate) mod marker;
mod merge;
mod snapshot;
pub(crate) mod staging;
pub(crate) mod token;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use iceberg::TableUpdate;
use iceberg::spec::UnboundPartitionSpec;
use shardgate_api::{Error, Progress, Result, without_deadline};
use tokio::time::sleep;
use tracing::warn;

use self::marker::{Marker, Standing};
use self::snapshot::Attempt;
use self::token::Token;
use crate::catalog::Outcome;
use crate::catalog::table::{StorageAccess, Table, WAYS_ON};
use crate::config::Settings;

/// After this many conflicts in a row, or this many failures, the task reports an error and recovers.
const MAX_CONFLICTS: usize = 100;
const MAX_FAILURES: usize = 3;

const MAX_PAUSE: Duration = Duration::from_secs(2);

/// Vended credentials last longer than this.
const ACCESS_FRESH_FOR: Duration = Duration::from_secs(60);

/// A worker's commits to one table. They take turns, so they conflict only with those of other workers.
#[derive(Default)]
pub(crate) struct Publisher {
    turn: tokio::sync::Mutex<()>,
    waiting: Mutex<Vec<Weak<Pending>>>,
    refuses_expiry: AtomicBool,
    last_access: Mutex<Option<(Instant, String, StorageAccess)>>,
}

struct Pending {
    token: Token,
    is_published: AtomicBool,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Publisher {
    pub(crate) async fn publish(&self, settings: &Settings, token: Token) -> Result<()> {
        let own = Arc::new(Pending { token, is_published: AtomicBool::new(false) });
        lock(&self.waiting).push(Arc::downgrade(&own));
        // The task that has the turn has a deadline of its own.
        let _turn = without_deadline(self.turn.lock()).await;
        lock(&self.waiting).retain(|other| other.strong_count() > 0);
        if own.is_published.load(SeqCst) {
            return Ok(());
        }
        let (Token { table: name, uuid, .. }, mut conflicts, mut failures) = (&own.token, 0, 0);
        let (mut previous, mut refusal) = (None::<Attempt>, None);
        loop {
            let started = Instant::now();
            let table = settings.catalog.load_same(name, uuid).await?;
            *lock(&self.last_access) =
                Some((started, table.metadata.location().into(), table.access.clone()));
            if let Some(attempt) = previous.take() {
                attempt.remove_if_lost(settings, &table).await;
            }
            if !is_due(settings, &table, &own.token).await? {
                staging::forget(settings, &table, &own.token).await;
                return Ok(());
            }
            let table = if own.token.has_deletes() {
                with_unpartitioned_spec(settings, table).await?
            } else {
                table
            };
            let group = self.group(settings, &table, &own).await;
            let tokens: Vec<_> = group.iter().map(|pending| &pending.token).collect();
            let expired = if refusal.is_some() || self.refuses_expiry.load(SeqCst) {
                Vec::new()
            } else {
                settings.retention.expired(&table)
            };
            let attempt = Attempt::prepare(settings, &table, &tokens, &expired).await?;

            match settings.catalog.commit(name, &attempt.requirements, &attempt.updates).await? {
                Outcome::Applied(committed) => {
                    if let Some(error) = refusal {
                        warn!(%error, "committing without expiring snapshots from now on");
                        self.refuses_expiry.store(true, SeqCst);
                    }
                    for pending in &group {
                        pending.is_published.store(true, SeqCst);
                        staging::forget(settings, &table, &pending.token).await;
                    }
                    expiry::remove_files(
                        settings.storage.files(&table.access),
                        &committed,
                        &expired,
                    )
                    .await;
                    return Ok(());
                }
                Outcome::Conflict if conflicts < MAX_CONFLICTS => conflicts += 1,
                Outcome::Conflict => {
                    return Err(Error::retry(format!(
                        "other writers have committed to {name} first, {MAX_CONFLICTS} times in a row. Raise `commit.interval`"
                    )));
                }
                Outcome::Refused(error) if !expired.is_empty() => refusal = Some(error),
                Outcome::Unknown(_) if failures < MAX_FAILURES => failures += 1,
                Outcome::Refused(error) | Outcome::Unknown(error) => return Err(error),
            }
            previous = Some(attempt);
            Progress::current().report();
            // The pause does not grow with the conflicts, because a loser would then keep losing.
            let longest =
                if failures > 0 { MAX_PAUSE } else { MAX_PAUSE.min(started.elapsed() * 4) };
            sleep(longest.mul_f64(fastrand::f64())).await;
        }
    }

    /// `own`, and the waiting tokens that can share its snapshot. Upserts cannot, because a delete file
    /// does not apply to the rows of its own snapshot.
    async fn group(
        &self,
        settings: &Settings,
        table: &Table,
        own: &Arc<Pending>,
    ) -> Vec<Arc<Pending>> {
        let mut group = vec![Arc::clone(own)];
        let waiting: Vec<_> = lock(&self.waiting).iter().filter_map(Weak::upgrade).collect();
        let mut tasks = HashSet::from([own.token.task]);
        for other in waiting.into_iter().filter(|_| own.token.only_appends()) {
            let token = &other.token;
            if token.only_appends()
                && (&token.owner, &token.uuid) == (&own.token.owner, &own.token.uuid)
                && tasks.insert(token.task)
                && is_due(settings, table, token).await.unwrap_or(false)
            {
                group.push(other);
            }
        }
        group
    }

    /// The table's location and storage settings, if a recent commit has loaded them.
    pub(crate) fn recent_access(&self) -> Option<(String, StorageAccess)> {
        let (at, location, access) = lock(&self.last_access).clone()?;
        (at.elapsed() < ACCESS_FRESH_FOR).then_some((location, access))
    }
}

fn is_unpublished(table: &Table, token: &Token) -> Result<bool> {
    match Marker::read(table, &token.owner)?.standing(token.task, token.after, &token.id) {
        Standing::Unpublished => Ok(true),
        Standing::Published | Standing::Forgotten => Ok(false),
        Standing::Ahead => Err(marker::gone_back(table, &token.owner)),
    }
}

/// Whether the token has yet to be published. Fails if it cannot be.
async fn is_due(settings: &Settings, table: &Table, token: &Token) -> Result<bool> {
    let name = &table.name;
    if !is_unpublished(table, token)? {
        return Ok(false);
    }
    // The token waits, because undoing the rollback would drop a snapshot that was added after it.
    Marker::read(table, &token.owner)?.refuse_rollback(table, token.task, token.accepted_loss)?;
    for manifest in &token.manifests {
        if !settings.storage.files(&table.access).exists(&manifest.path).await? {
            // Someone else may have published the token since, and removed the manifest after a merge.
            let table = settings.catalog.load_same(name, &token.uuid).await?;
            if !is_unpublished(&table, token)? {
                return Ok(false);
            }
            return Err(Error::fail(format!(
                "the committed file {} was deleted before it was added to {name}, as by a removal of orphan files. {WAYS_ON}",
                manifest.path
            )));
        }
    }
    Ok(true)
}

/// Delete files belong to a spec without fields, so that they apply to every partition. A tombstone does
/// not name its row's partition, and an update may move the row to another.
pub(crate) async fn with_unpartitioned_spec(
    settings: &Settings,
    mut table: Table,
) -> Result<Table> {
    for _ in 0..MAX_CONFLICTS {
        if table.unpartitioned_spec().is_some() {
            return Ok(table);
        }
        let next_id = table.metadata.partition_specs_iter().map(|spec| spec.spec_id() + 1).max();
        let spec = UnboundPartitionSpec::builder().with_spec_id(next_id.unwrap_or(0)).build();
        let update = TableUpdate::AddSpec { spec };
        match settings.catalog.commit(&table.name, &[table.is_same_table()], &[update]).await? {
            Outcome::Applied(_) | Outcome::Conflict => {}
            Outcome::Refused(error) | Outcome::Unknown(error) => return Err(error),
        }
        table = settings.catalog.load_same(&table.name, &table.uuid()).await?;
    }
    Err(Error::retry(format!(
        "the catalog adds no partition spec without fields to {}, which upserts need",
        table.name
    )))
}
