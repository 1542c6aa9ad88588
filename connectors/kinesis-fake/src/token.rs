//! An iterator, or a listing's token.

use std::time::Duration;

use crate::service::Service;

/// Also the life of a subscription.
pub(crate) const LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub stream: usize,
    pub created: u64,
    pub shard: usize,
    pub record: usize,
    issued: Duration,
}

impl Token {
    pub(crate) fn issue(service: &Service, stream: usize, shard: usize, record: usize) -> String {
        let (created, issued) = (service.streams[stream].created, service.clock().as_millis());
        format!("{stream}/{created}/{shard}/{record}/{issued}")
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let numbers: Option<Vec<usize>> = text.split('/').map(|part| part.parse().ok()).collect();
        let [stream, created, shard, record, issued] = numbers?.try_into().ok()?;
        let issued = Duration::from_millis(issued as u64);
        Some(Self { stream, created: created as u64, shard, record, issued })
    }

    pub(crate) fn has_expired(self, service: &Service) -> bool {
        service.clock().saturating_sub(self.issued) > LIFE
    }
}
