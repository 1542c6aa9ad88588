//! Compares what each load has yielded with what was really committed.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardgate_api::{CheckpointLog, EntryFilter, Interest, LogEvent, Result, async_trait};

use crate::process::Process;
use crate::store::CLAIM;

pub struct AuditedLog {
    process: Arc<Process>,
    log: Box<dyn CheckpointLog>,
    filter: Option<EntryFilter>,
    /// The load must be exact for each key that was last written at or before this offset.
    target: i64,
    incarnation: u32,
    /// `None` once it is loaded.
    loaded: Option<BTreeMap<Vec<u8>, Option<Vec<u8>>>>,
}

impl AuditedLog {
    pub fn new(process: &Arc<Process>, log: Box<dyn CheckpointLog>, target: i64) -> Self {
        Self {
            process: Arc::clone(process),
            log,
            filter: None,
            target,
            incarnation: process.world.lock().log.incarnation,
            loaded: Some(BTreeMap::new()),
        }
    }

    fn audit(&self, loaded: &BTreeMap<Vec<u8>, Option<Vec<u8>>>) {
        let state = &mut *self.process.world.lock();
        // Nothing can be committed after a load that a restore has overtaken.
        if state.has_gone_back || state.log.incarnation != self.incarnation {
            return;
        }
        let wrong = state.log.truth.iter().find(|(key, (offset, value))| {
            *offset as i64 <= self.target
                && !key.starts_with(CLAIM)
                && self.filter.is_none_or(|filter| filter(key, value.as_deref()) == Interest::Whole)
                && loaded.get(*key).unwrap_or(&None) != value
        });
        state.report.judge(wrong.map_or(Ok(()), |(key, (offset, _))| {
            let key = String::from_utf8_lossy(key);
            Err(format!(
                "G1: a load in {} disagrees with offset {offset} about {key}",
                self.process.name
            ))
        }));
    }
}

#[async_trait]
impl CheckpointLog for AuditedLog {
    async fn next(&mut self) -> Result<LogEvent> {
        let event = self.log.next().await?;
        match (&event, &mut self.loaded) {
            (LogEvent::Entry(entry), Some(loaded)) => {
                loaded.insert(entry.key.clone(), entry.value.clone());
            }
            (LogEvent::Loaded, loaded) => {
                let loaded = loaded.take().expect("a log is loaded once");
                self.audit(&loaded);
            }
            _ => {}
        }
        Ok(event)
    }

    fn set_filter(&mut self, filter: EntryFilter) {
        self.filter = Some(filter);
        self.log.set_filter(filter);
    }

    fn is_advancing(&self) -> bool {
        self.log.is_advancing()
    }

    fn replay(&self) -> Box<dyn CheckpointLog> {
        let replay = self.log.replay();
        let reach = replay.replay_reach().unwrap_or(self.target);
        Box::new(Self::new(&self.process, replay, reach))
    }

    fn replay_reach(&self) -> Option<i64> {
        self.log.replay_reach().filter(|_| self.process.world.scenario.shares_state_passes)
    }
}
