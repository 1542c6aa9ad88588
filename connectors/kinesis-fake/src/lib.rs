//! A Kinesis server on loopback, for the demo and for tests.
//!
//! It speaks the service's JSON protocol for the calls that a reader makes, and is as strict as the
//! service is documented to be: rate limits, expiring iterators and tokens, paged listings, ends of
//! shards. Records, reshards and faults are scripted through [`FakeKinesis`].

mod aggregate;
mod faults;
mod limits;
mod operations;
mod server;
mod stream;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;

pub use aggregate::{aggregate, seal};
pub use faults::{Call, Fault};
pub use stream::{Shard, Stream, hash_key};

use crate::operations::Service;

/// The name of the stream that every fake starts with.
pub const STREAM: &str = "orders";

/// The environment under which an AWS client looks nowhere but at the endpoint it is given.
pub const AWS_ENV: [(&str, &str); 6] = [
    ("AWS_ACCESS_KEY_ID", "fake"),
    ("AWS_SECRET_ACCESS_KEY", "fake"),
    ("AWS_REGION", "us-east-1"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("AWS_CONFIG_FILE", "/dev/null"),
    ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
];

/// A running server with one stream, [`STREAM`]. It stops when this is dropped.
pub struct FakeKinesis {
    service: Arc<Mutex<Service>>,
    address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl FakeKinesis {
    /// Starts a server on a free port, with a stream of `shards` equal shards.
    pub fn start(shards: usize) -> std::io::Result<Self> {
        let service = Arc::new(Mutex::new(Service::new(shards)));
        let (stop, stopped) = oneshot::channel();
        let address = server::spawn(Arc::clone(&service), stopped)?;
        Ok(Self { service, address, _stop: stop })
    }

    /// The URL to give a client.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Reads or changes the stream. No call is answered meanwhile.
    pub fn stream<T>(&self, action: impl FnOnce(&mut Stream) -> T) -> T {
        action(&mut self.service().stream)
    }

    /// Deletes the stream and creates it again with `shards` empty shards.
    pub fn recreate(&self, shards: usize) {
        let mut service = self.service();
        service.stream = Stream::new(shards, service.stream.created + 1);
    }

    /// Answers the next `times` calls of this kind with `fault`: of one shard, or of any.
    pub fn inject(&self, call: Call, shard: Option<usize>, fault: Fault, times: usize) {
        self.service().faults.push(call, shard, fault, times);
    }

    /// Drops the faults that have not been served, and returns how many there were.
    pub fn clear_faults(&self) -> usize {
        self.service().faults.clear()
    }

    /// Ages every iterator and token that has been handed out.
    pub fn age_iterators(&self, by: Duration) {
        self.service().aged += by;
    }

    /// Lets another reader use `calls` of each shard's five calls a second.
    pub fn share_shards(&self, calls: usize) {
        self.service().rival_calls = calls;
    }

    /// How many calls of this kind have come: for one shard, or for any.
    pub fn calls(&self, call: Call, shard: Option<usize>) -> usize {
        let service = self.service();
        let matching = service
            .calls
            .iter()
            .filter(|((c, s), _)| *c == call && (shard.is_none() || *s == shard));
        matching.map(|(_, count)| count).sum()
    }

    /// How many calls were refused with this exception, scripted faults aside.
    pub fn refusals(&self, exception: &str) -> usize {
        self.service().refusals.get(exception).copied().unwrap_or(0)
    }

    fn service(&self) -> MutexGuard<'_, Service> {
        self.service.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
