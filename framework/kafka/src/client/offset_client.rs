//! A consumer that async code uses to look up and commit offsets.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::error::KafkaResult;
use shardgate_api::Result;
use tokio::sync::{Mutex, Semaphore};

use crate::Connection;
use crate::client::blocking::call_blocking;
use crate::client::errors::{Acl, classify};
use crate::client::{AnyClient, Consumer, Detached};

/// Each call occupies a thread.
const MAX_CONCURRENT_CALLS: usize = 8;

/// Looks up partition offsets, and reads and commits a group's offsets, without blocking the runtime.
///
/// Its consumer joins no group and reads no records. The isolation level is `read_uncommitted`, so
/// a partition's end includes open transactions.
pub struct OffsetClient {
    connection: Connection,
    group: String,
    /// Created on first use, and again after it has hung.
    client: Mutex<Option<Arc<Detached<Consumer>>>>,
    calls: Arc<Semaphore>,
}

impl OffsetClient {
    /// Creates a client for the consumer group `group`. It connects on the first call.
    pub fn new(connection: Connection, group: String) -> Self {
        let calls = Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS));
        Self { connection, group, client: Mutex::default(), calls }
    }

    /// Runs the blocking `call` on another thread. Up to eight calls run at once, and the others wait.
    ///
    /// An error reads "cannot `action`", and names the missing ACL among `needs` if access was denied.
    /// A call that takes over 50 s fails, and the consumer is replaced. If the future is dropped,
    /// a `call` that has started still runs to its end.
    pub async fn call<T: Send + 'static>(
        &self,
        action: String,
        needs: &[Acl<'_>],
        call: impl FnOnce(&Consumer) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.client().await?;
        let used = Arc::clone(&client);
        let run = move || {
            client.renew_token();
            let response = call(&client);
            while client.poll(Duration::ZERO).is_some() {}
            (response, client.take_connection_error())
        };
        let outcome = call_blocking(&self.calls, run).await;
        if outcome.is_err() {
            self.client.lock().await.take_if(|current| Arc::ptr_eq(current, &used));
        }
        let (response, cause) =
            outcome.map_err(|error| error.context(format!("cannot {action}")))?;
        let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
        let action = format!("{action} at {}{cause}", self.connection.brokers());
        response.map_err(|error| classify(action, &error, needs))
    }

    async fn client(&self) -> Result<Arc<Detached<Consumer>>> {
        let mut current = self.client.lock().await;
        if let Some(client) = &*current {
            return Ok(Arc::clone(client));
        }
        let Self { connection, group, .. } = self;
        // A position may lie beyond a transaction that is open.
        let fixed = [("group.id", &**group), ("isolation.level", "read_uncommitted")];
        let client = Detached::new(connection.consumer(&[], &fixed).await?);
        Ok(Arc::clone(current.insert(Arc::new(client))))
    }
}
