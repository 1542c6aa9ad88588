//! The `file` source and the `file` sink. Each record is one line.

mod sink;
mod source;

use shardgate_api::{Error, Result};

pub use sink::FileSinkConfig;
pub use source::FileSourceConfig;

/// Runs `work` on a thread that may block. The work continues even if this future is cancelled.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::retry)?
}
