//! Stores the history in the checkpoint store, under a reserved pipeline name.
//!
//! Workers without a Kafka need this, because their local folder may be read-only or may be lost
//! with their container.

use shardgate_api::{CheckpointStore, Claim, Entry, Holder, LogEvent, Result};
use tokio::sync::Mutex;

use super::Run;
use crate::cluster::entries::{decode, encode, key};

/// A real pipeline with this name is not disturbed: it ignores these keys, and no task is fenced.
pub(crate) const PIPELINE_NAME: &str = "_history";

const KIND: &str = "_run";

/// Serializes access. The pipelines of one worker would otherwise fence each other.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

pub(super) async fn read(store: &dyn CheckpointStore) -> Result<Vec<Run>> {
    let _alone = ONE_AT_A_TIME.lock().await;
    let mut runs = Vec::new();
    if store.exists().await? {
        let mut log = store.claim(Holder::Observer).await?.log;
        while let LogEvent::Entry(Entry { key, value, .. }) = log.next().await? {
            let is_run = key.starts_with(format!(r#"["{KIND}","#).as_bytes());
            runs.extend(value.filter(|_| is_run).and_then(|value| decode::<Run>(&value)));
        }
    }
    Ok(runs)
}

/// The pipeline's own store must already be set up.
pub(super) async fn write(store: &dyn CheckpointStore, run: &Run) -> Result<()> {
    let _alone = ONE_AT_A_TIME.lock().await;
    store.set_up().await?;
    let Claim { mut transaction, .. } = store.claim(Holder::Observer).await?;
    let key = key(&[KIND, &run.name, &run.store_digest()]);
    transaction.commit(vec![Entry::new(key.into_bytes(), encode(run))]).await
}
