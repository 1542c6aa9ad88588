//! Adds a deadline to reads that no task's deadline covers.

use std::time::Duration;

use shardgate_api::{Error, Result, async_trait, with_deadline};

use crate::{Reader, Run, Selection, Start};

/// Longer than the time for which an abandoned transaction blocks the log under default settings.
const READ_DEADLINE: Duration = Duration::from_secs(120);

pub(super) struct WithDeadline(pub Box<dyn Reader>);

#[async_trait]
impl Reader for WithDeadline {
    fn seek(&mut self, start: Start, selection: Selection) {
        self.0.seek(start, selection);
    }

    async fn next(&mut self) -> Result<Run> {
        with_deadline(READ_DEADLINE, self.0.next()).await.unwrap_or_else(|| {
            Err(Error::retry("the topic is unreachable, or blocked by an open transaction"))
        })
    }
}
