//! Runs blocking calls to a shared Kafka client, and gives up those that hang.

use std::sync::Arc;
use std::time::Duration;

use shardgate_api::{Error, Result, with_deadline, without_deadline};
use tokio::sync::Semaphore;

/// The calls have timeouts of their own, which a deadlocked client does not keep. The longest is
/// that of an offset commit, which waits up to 45 s for a coordinator.
const DEADLINE: Duration = Duration::from_secs(50);

/// Runs `call` on another thread once `threads` has a permit. After an error, replace the client.
pub async fn call_blocking<T: Send + 'static>(
    threads: &Arc<Semaphore>,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let permit = without_deadline(Arc::clone(threads).acquire_owned()).await;
    // A task holds the permit, so it outlives a cancelled caller but not a thread that hangs.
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
