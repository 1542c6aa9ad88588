//! The `file` source and the `file` sink: a line for each record.

mod sink;
mod source;

use shardgate_api::{Error, Result};

pub use sink::FileSinkConfig;
pub use source::FileSourceConfig;

/// Runs `work` on a thread that may block. It goes on if this is cancelled.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::retry)?
}
