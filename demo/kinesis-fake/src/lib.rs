//! A fake Kinesis server on the loopback interface, for the demo and for tests.
//!
//! The server implements the JSON protocol for the calls that polling and fan-out need, for
//! PutRecords, for creating, resharding and deleting a stream, and for the AssumeRole call of STS.
//! It enforces the service's documented behaviour:
//!
//! - signatures, accounts and policies
//! - rate limits
//! - expiry of iterators, subscriptions and credentials
//! - paginated listings, and the ends of shards
//! - continuous trimming
//! - iterators that advance slowly through time without records
//!
//! Use [`FakeKinesis`] to script records, reshards and faults.

mod aggregate;
mod consumers;
mod faults;
mod identity;
mod limits;
mod managing;
mod policy;
mod polling;
mod putting;
mod reading;
mod server;
mod service;
mod signature;
mod stream;
mod sts;
mod subscription;
mod token;
mod wire;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;

pub use aggregate::{aggregate, seal};
pub use faults::{Call, Fault};
pub use stream::{Shard, Stream, hash_key};
pub use sts::Role;

use crate::service::Service;

/// The name of the stream that every fake starts with.
pub const STREAM: &str = "orders";

/// The account of that stream, and of every caller that has not assumed a role.
pub const ACCOUNT: &str = "123456789012";

/// The age of a new stream. It is longer than the stream's retention period.
const AGE_SECONDS: u64 = 30 * 86_400;

/// The access key, and also the secret, of the user that every fake starts with.
const DEFAULT_KEY: &str = "fake";

/// Environment variables that make an AWS client contact only the endpoint that it is given.
pub const AWS_ENV: [(&str, &str); 7] = [
    ("AWS_ACCESS_KEY_ID", DEFAULT_KEY),
    ("AWS_SECRET_ACCESS_KEY", DEFAULT_KEY),
    ("AWS_REGION", "us-east-1"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("AWS_CONFIG_FILE", "/dev/null"),
    ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
    ("NO_PROXY", "127.0.0.1,localhost"),
];

/// A running server, whose first stream is [`STREAM`]. Dropping this value stops the server.
pub struct FakeKinesis {
    service: Arc<Mutex<Service>>,
    address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl FakeKinesis {
    /// Starts a server on a free port, with a stream of `shards` equal shards.
    pub fn start(shards: usize) -> std::io::Result<Self> {
        let service = Arc::new(Mutex::new(Service::new(new_stream(ACCOUNT, STREAM, shards))));
        let (stop, stopped) = oneshot::channel();
        let address = server::spawn(Arc::clone(&service), stopped)?;
        Ok(Self { service, address, _stop: stop })
    }

    /// The URL to give a client.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Reads or changes the first stream. The server handles no calls meanwhile.
    pub fn stream<T>(&self, action: impl FnOnce(&mut Stream) -> T) -> T {
        self.stream_at(0, action)
    }

    /// Reads or changes the stream with this index.
    pub fn stream_at<T>(&self, index: usize, action: impl FnOnce(&mut Stream) -> T) -> T {
        action(&mut self.change().streams[index])
    }

    /// Adds a stream of `shards` equal shards, and returns its index.
    pub fn add_stream(&self, account: &str, name: &str, shards: usize) -> usize {
        let streams = &mut self.service().streams;
        streams.push(new_stream(account, name, shards));
        streams.len() - 1
    }

    /// The names of the streams that exist.
    pub fn stream_names(&self) -> Vec<String> {
        self.service()
            .streams
            .iter()
            .filter(|each| each.exists)
            .map(|each| each.name.clone())
            .collect()
    }

    /// Lets callers assume `role`.
    pub fn add_role(&self, role: Role) {
        self.service().roles.push(role);
    }

    /// Accepts these credentials for [`ACCOUNT`], besides those of [`AWS_ENV`]. `token` may be empty.
    pub fn add_user(&self, access_key: &str, secret: &str, token: &str) {
        self.service().identities.add_user(access_key, secret, token);
    }

    /// Restricts a role to what the IAM policy `document` allows. Without a role's ARN, restricts
    /// all users.
    pub fn enforce_policy(&self, role: Option<&str>, document: &serde_json::Value) {
        let policy = serde_json::from_value(document.clone()).expect("the policy is valid");
        self.service().identities.policies.insert(role.map(str::to_owned), policy);
    }

    /// Sends chunked responses without `Content-Length`, as an inspecting proxy may do.
    pub fn omit_content_length(&self) {
        self.service().omits_content_length = true;
    }

    /// Sets back the clock for signature checks and `Date` headers, so that the caller's clock is
    /// ahead. Use [`Stream::put_aged`] to add records with arrival times that match this clock.
    pub fn set_clock_back(&self, by: Duration) {
        self.service().clock_offset = by;
    }

    /// Deletes the first stream and creates it again with `shards` empty shards.
    pub fn recreate(&self, shards: usize) {
        self.stream(|stream| *stream = Stream::new(ACCOUNT, STREAM, shards, stream.created + 1));
    }

    /// Responds to the next `times` calls of this kind with `fault`. If `shard` is set, only calls
    /// for shards with that index are affected.
    pub fn inject(&self, call: Call, shard: Option<usize>, fault: Fault, times: usize) {
        self.service().faults.push(call, shard, fault, times);
    }

    /// Removes the faults that have not been triggered, and returns how many there were.
    pub fn clear_faults(&self) -> usize {
        self.service().faults.clear()
    }

    /// Adds `by` to the age of every existing iterator, pagination token and subscription.
    pub fn age_iterators(&self, by: Duration) {
        self.change().aged += by;
    }

    /// Simulates another reader that uses `calls` of each shard's five calls a second.
    pub fn share_shards(&self, calls: usize) {
        self.service().rival_calls = calls;
    }

    /// The number of calls of this kind received so far, for one shard or for all.
    pub fn calls(&self, call: Call, shard: Option<usize>) -> usize {
        let service = self.service();
        let matching = service
            .calls
            .iter()
            .filter(|((c, s), _)| *c == call && (shard.is_none() || *s == shard));
        matching.map(|(_, count)| count).sum()
    }

    /// The number of calls that were rejected with this exception, excluding scripted faults.
    pub fn refusals(&self, exception: &str) -> usize {
        self.service().refusals.get(exception).copied().unwrap_or(0)
    }

    /// How many requests came over HTTP/2.
    pub fn http2_calls(&self) -> usize {
        self.service().http2_calls
    }

    /// Also wakes the subscriptions, which check for changes once the lock is released.
    fn change(&self) -> MutexGuard<'_, Service> {
        let service = self.service();
        service.changes.send_replace(());
        service
    }

    fn service(&self) -> MutexGuard<'_, Service> {
        self.service.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn new_stream(account: &str, name: &str, shards: usize) -> Stream {
    Stream::new(account, name, shards, stream::now_millis() / 1000 - AGE_SECONDS)
}
