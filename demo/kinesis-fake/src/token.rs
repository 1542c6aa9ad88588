//! Encodes and decodes shard iterators and ListShards pagination tokens.

use std::time::Duration;

use crate::reading::Cursor;
use crate::service::Service;

/// The lifetime of a token, and also of a subscription.
pub(crate) const LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub stream: usize,
    pub created: u64,
    pub shard: usize,
    pub cursor: Cursor,
    issued: Duration,
}

impl Token {
    pub(crate) fn issue(service: &Service, stream: usize, shard: usize, cursor: Cursor) -> String {
        let Cursor { record, millis } = cursor;
        let (created, issued) = (service.streams[stream].created, service.clock().as_millis());
        format!("{stream}/{created}/{shard}/{record}/{millis}/{issued}")
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let numbers: Option<Vec<usize>> = text.split('/').map(|part| part.parse().ok()).collect();
        let [stream, created, shard, record, millis, issued] = numbers?.try_into().ok()?;
        let issued = Duration::from_millis(issued as u64);
        let cursor = Cursor { record, millis: millis as u64 };
        Some(Self { stream, created: created as u64, shard, cursor, issued })
    }

    pub(crate) fn has_expired(self, service: &Service) -> bool {
        service.clock().saturating_sub(self.issued) > LIFE
    }
}
