//! Starts workers and servers for tests, and observes them as a user would. The rig shares no code
//! with the product, and panics on anything unexpected.

mod command;
mod connect;
#[cfg(target_os = "linux")]
mod hang;
mod http;
mod iceberg;
mod jars;
mod kafka;
mod kafka_policy;
mod kafka_versions;
mod kinesis;
mod ledger;
mod nginx;
mod oauth;
mod old_logs;
mod opensearch;
mod postgres;
mod process;
mod proxy;
mod registry;
mod release;
mod rig;
mod s3;
mod secured;
mod tls;
mod webhook;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use command::{Printed, Running};
pub use connect::Connect;
pub use http::{Reply, request};
pub use iceberg::{IcebergCatalog, fetch_iceberg};
pub use jars::fetch_jars;
pub use kafka::{Isolation, Kafka, Message, Tail, consumer_from_start};
pub use kafka_policy::Service;
pub use kafka_versions::ZooKeeper;
pub use kinesis::{KinesisLocal, kinesis_client};
pub use ledger::Ledger;
pub use nginx::Nginx;
pub use oauth::{TokenEndpoint, unsecured_token};
pub use old_logs::{NO_COMPACTION, commits_in};
pub use opensearch::OpenSearch;
pub use postgres::Postgres;
pub use process::{Process, free_port};
pub use proxy::{END_TXN, Keep, Link, Proxy, Tap};
pub use registry::{Mood, Registry};
pub use release::release_program;
pub use rig::{Checkpoint, Gate, Rig};
pub use s3::S3;
pub use secured::{Acl, PASSWORD, Secured};
pub use tls::{TlsFront, self_signed};
pub use webhook::{Received, Respond, Webhook};
pub use worker::Worker;

/// The timeout of every wait. It is long enough for a loaded machine, and no passing test reaches
/// it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Sets its flag when dropped, so that scoped threads stop even if the test panics.
pub struct Stop<'a>(pub &'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Runs `future` to completion.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn required_env(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: this needs real servers, so use tests/run"))
}
