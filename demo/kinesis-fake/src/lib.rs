//! A Kinesis server on loopback, for the demo and for tests.
//!
//! It speaks the service's JSON protocol for the calls that a reader makes, by polling or by fan-out,
//! PutRecords, and STS's AssumeRole. It is as strict as the service is documented to be: signatures,
//! accounts and policies, rate limits, expiring iterators, subscriptions and credentials, paged
//! listings, ends of shards, continuous trimming, and iterators that crawl through empty time.
//! Records, reshards and faults are scripted through [`FakeKinesis`].

mod aggregate;
mod consumers;
mod faults;
mod identity;
mod limits;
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

/// The account of that stream, and of every caller that has assumed no role.
pub const ACCOUNT: &str = "123456789012";

/// Every stream is older than its retention period.
const AGE_SECONDS: u64 = 30 * 86_400;

/// The access key, and also the secret, of the user that every fake starts with.
const DEFAULT_KEY: &str = "fake";

/// The environment under which an AWS client looks nowhere but at the endpoint it is given.
pub const AWS_ENV: [(&str, &str); 7] = [
    ("AWS_ACCESS_KEY_ID", DEFAULT_KEY),
    ("AWS_SECRET_ACCESS_KEY", DEFAULT_KEY),
    ("AWS_REGION", "us-east-1"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("AWS_CONFIG_FILE", "/dev/null"),
    ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
    ("NO_PROXY", "127.0.0.1,localhost"),
];

/// A running server whose first stream is [`STREAM`]. It stops when this is dropped.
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

    /// Reads or changes the first stream. No call is answered meanwhile.
    pub fn stream<T>(&self, action: impl FnOnce(&mut Stream) -> T) -> T {
        self.stream_at(0, action)
    }

    /// The same for any stream.
    pub fn stream_at<T>(&self, index: usize, action: impl FnOnce(&mut Stream) -> T) -> T {
        action(&mut self.change().streams[index])
    }

    /// Adds a stream of `shards` equal shards, and returns its index.
    pub fn add_stream(&self, account: &str, name: &str, shards: usize) -> usize {
        let streams = &mut self.service().streams;
        streams.push(new_stream(account, name, shards));
        streams.len() - 1
    }

    /// Lets callers assume `role`.
    pub fn add_role(&self, role: Role) {
        self.service().roles.push(role);
    }

    /// Accepts these credentials for [`ACCOUNT`], besides those of [`AWS_ENV`]. `token` may be empty.
    pub fn add_user(&self, access_key: &str, secret: &str, token: &str) {
        self.service().identities.add_user(access_key, secret, token);
    }

    /// Allows the role with this ARN, or else all users, only what the IAM policy `document` allows.
    pub fn enforce_policy(&self, role: Option<&str>, document: &serde_json::Value) {
        let policy = serde_json::from_value(document.clone()).expect("the policy is valid");
        self.service().identities.policies.insert(role.map(str::to_owned), policy);
    }

    /// Sends answers in chunks and without `Content-Length`, as a proxy that inspects them may.
    pub fn omit_content_length(&self) {
        self.service().omits_content_length = true;
    }

    /// Sets back the clock that checks signatures and dates answers, so that a caller's is ahead.
    /// Use [`Stream::put_aged`] for records that arrive by that clock.
    pub fn set_clock_back(&self, by: Duration) {
        self.service().clock_offset = by;
    }

    /// Deletes the first stream and creates it again with `shards` empty shards.
    pub fn recreate(&self, shards: usize) {
        self.stream(|stream| *stream = Stream::new(ACCOUNT, STREAM, shards, stream.created + 1));
    }

    /// Answers the next `times` calls of this kind with `fault`: of the shards with one index, or of any.
    pub fn inject(&self, call: Call, shard: Option<usize>, fault: Fault, times: usize) {
        self.service().faults.push(call, shard, fault, times);
    }

    /// Drops the faults that have not been served, and returns how many there were.
    pub fn clear_faults(&self) -> usize {
        self.service().faults.clear()
    }

    /// Ages every iterator, token and subscription that has been handed out.
    pub fn age_iterators(&self, by: Duration) {
        self.change().aged += by;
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

    /// How many requests came over HTTP/2.
    pub fn http2_calls(&self) -> usize {
        self.service().http2_calls
    }

    /// The subscriptions look again once the lock is released.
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
