//! Runs blocking calls to a shared Kafka client, and abandons calls that hang.

use std::sync::Arc;
use std::time::Duration;

use shardgate_api::{Error, Result, with_deadline, without_deadline};
use tokio::sync::Semaphore;

/// The calls have their own timeouts, but a deadlocked client ignores them. The longest timeout is
/// for an offset commit, which waits up to 45 s for a coordinator.
const DEADLINE: Duration = Duration::from_secs(50);

/// Runs `call` on a blocking thread once `threads` has a permit. After an error, the caller must
/// replace the client.
pub(crate) async fn call_blocking<T: Send + 'static>(
    threads: &Arc<Semaphore>,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let permit = without_deadline(Arc::clone(threads).acquire_owned()).await;
    // A spawned task holds the permit. The permit thus stays taken if the caller is cancelled, but
    // is released if the thread hangs.
    let watch = tokio::spawn(async move {
        let _permit = permit;
        with_deadline(DEADLINE, tokio::task::spawn_blocking(call)).await
    });
    match without_deadline(watch).await.map_err(Error::retry)? {
        Some(output) => output.map_err(Error::retry),
        None => Err(Error::retry(format!(
            "a Kafka client has hung for {} s, and is replaced",
            DEADLINE.as_secs()
        ))),
    }
}
