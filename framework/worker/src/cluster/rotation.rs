//! Notices rotated secrets.
//!
//! While a login fails, the references of the files are resolved again every few seconds. If a value
//! has changed, the cluster's Kafka clients get the new login, and a supervisor builds its pipeline
//! again.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardgate_kafka::Connection;
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::catalog::{Definition, ManagedBy};
use super::{Node, explain, lock};
use crate::config::{self, WorkerFile, api_policy, expand};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// The worker file with the newest values of its references, and the digest of those values.
pub(super) struct CurrentWorkerFile(Mutex<(Arc<WorkerFile>, Option<String>)>);

impl CurrentWorkerFile {
    pub(super) fn new(original: &Arc<WorkerFile>) -> Self {
        Self(Mutex::new((Arc::clone(original), original.digest_of_values())))
    }
}

impl Node {
    /// Keeps the old values while the new ones cannot be read or are invalid. It can block.
    pub(super) fn current_worker_file(&self) -> Arc<WorkerFile> {
        let (worker, known) = &mut *lock(&self.current_worker_file.0);
        let digest = self.worker.digest_of_values();
        if digest.is_some() && digest != *known {
            *known = digest;
            match self.worker.with_current_values() {
                Ok(fresh) => *worker = Arc::new(fresh),
                Err(errors) => warn!(
                    error = explain(&errors),
                    "the worker file's secrets have changed to invalid values; keeping the old ones"
                ),
            }
        }
        Arc::clone(worker)
    }

    /// A digest of all values that a build of `definition` would use now. It can block.
    pub(super) fn digest_of_values(&self, definition: &Definition) -> Option<String> {
        if definition.managed_by == ManagedBy::Api {
            api_policy::check(&definition.pipeline, &self.worker).ok()?;
        }
        let folder = self.folder_of(definition.name(), definition);
        Some(
            expand::digest_of_values(&definition.pipeline, &folder)?
                + &self.worker.digest_of_values()?,
        )
    }
}

/// Gives the clients of the cluster's Kafka a rotated login. Never returns.
pub(super) async fn follow_login(node: Arc<Node>, kafka: Connection) {
    let mut in_use = node.worker.kafka.clone();
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if !kafka.has_failed_login() {
            continue;
        }
        let (node, old) = (Arc::clone(&node), in_use.clone());
        let reconnect = move || {
            let keys =
                node.current_worker_file().kafka.clone().filter(|new| Some(new) != old.as_ref())?;
            Some((config::connect(&keys).ok()?, keys))
        };
        if let Ok(Some((newer, keys))) = spawn_blocking(reconnect).await {
            info!("logging in to the cluster's Kafka with a changed secret");
            kafka.take_login_of(&newer);
            in_use = Some(keys);
        }
    }
}
