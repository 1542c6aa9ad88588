//! The record of the pipeline's commits that workers keep apart from the checkpoints.

use std::sync::Arc;

use shardgate_api::{Result, async_trait};
use shardgate_runtime::{History, Past};

use crate::scenario::chance;
use crate::world::World;

pub struct ModelHistory(pub Arc<World>);

#[async_trait]
impl History for ModelHistory {
    async fn recall(&self) -> Result<Past> {
        Ok(self.0.lock().past.clone())
    }

    async fn record_run(&self) -> Result<()> {
        self.0.lock().past.store = Some(String::new());
        Ok(())
    }

    /// A real history learns of only some commits.
    fn record_commit(&self, task: u32, epoch: u64) {
        if chance(0.5) {
            let epochs = &mut self.0.lock().past.epochs;
            epochs.insert(task, epochs.get(&task).map_or(epoch, |known| epoch.max(*known)));
        }
    }
}
