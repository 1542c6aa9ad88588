//! The admin client of one cluster, and the thread that polls it. The requests are in `admin`.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::{BaseProducer, Producer};
use shardgate_api::Result;
use tokio::sync::Semaphore;

use crate::client::callbacks::Callbacks;
use crate::client::errors::thread_spawn_error;
use crate::client::ffi::{self, AdminResult};
use crate::client::{AnyClient, Detached, TIMEOUT};

/// Each call blocks a thread.
const MAX_CONCURRENT_CALLS: usize = 64;

/// How many brokers are tried in sequence before the cluster counts as unreachable.
const MAX_BROKERS_TRIED: usize = 3;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The admin client is a producer, because `rdkafka`'s admin type cannot be polled for the cause of
/// a failure.
pub(crate) type AdminClient = BaseProducer<Callbacks>;

pub(crate) struct PolledAdmin {
    pub client: AdminClient,
    /// Held while callbacks are served, so that the next holder sees everything that they reported.
    serving: Mutex<()>,
    /// The broker that responded last. Another request to it needs no new connection.
    last_broker: AtomicI32,
}

impl PolledAdmin {
    /// Takes `client` over, and starts the thread that polls it.
    pub(crate) fn start(client: AdminClient) -> Result<AdminHandle> {
        let polled = Self { client, serving: Mutex::default(), last_broker: AtomicI32::new(-1) };
        let handle = Arc::new(Detached::new(polled));
        let weak = Arc::downgrade(&handle);
        let thread = std::thread::Builder::new().name("kafka-admin".into());
        thread.spawn(move || keep_polling(&weak)).map_err(thread_spawn_error)?;
        Ok(handle)
    }

    /// Returns the ids of the live brokers. The first is a broker that has just responded.
    pub(crate) fn brokers(&self) -> AdminResult<Vec<i32>> {
        let mut known = ffi::cluster::known_brokers(&self.client, TIMEOUT);
        let last = self.last_broker.load(Ordering::Relaxed);
        fastrand::shuffle(&mut known);
        known.sort_by_key(|id| *id != last);
        known.truncate(MAX_BROKERS_TRIED);
        let timeout = if known.len() > 1 { TIMEOUT / 2 } else { TIMEOUT };
        let mut failure = Code::BrokerTransportFailure.into();
        for broker in known {
            match ffi::cluster::live_brokers(&self.client, broker, timeout) {
                Ok(mut live) => {
                    self.last_broker.store(broker, Ordering::Relaxed);
                    live.retain(|other| *other != broker);
                    live.insert(0, broker);
                    return Ok(live);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub(crate) fn serve_callbacks(&self) {
        let _serving = self.serving.lock().unwrap_or_else(PoisonError::into_inner);
        self.client.renew_token();
        // The client sends no records, so this counts only waiting events.
        while self.client.in_flight_count() > 0 {
            self.client.poll(Duration::ZERO);
        }
    }
}

pub(crate) type AdminHandle = Arc<Detached<PolledAdmin>>;

/// The admin client of one cluster, which is created on first use, and the state that its callers
/// share.
pub(crate) struct AdminState {
    pub client: tokio::sync::Mutex<Option<AdminHandle>>,
    pub calls: Arc<Semaphore>,
    /// Held while a topic is created or gets more partitions. MSK Serverless allows two such
    /// requests per second.
    pub changing_topics: tokio::sync::Mutex<()>,
    /// Whether the cluster has refused the optional settings of a compacted topic.
    pub refuses_tuning: AtomicBool,
}

impl Default for AdminState {
    fn default() -> Self {
        Self {
            client: tokio::sync::Mutex::default(),
            calls: Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS)),
            changing_topics: tokio::sync::Mutex::default(),
            refuses_tuning: AtomicBool::new(false),
        }
    }
}

/// Renews the client's token and serves its callbacks until the client is dropped.
fn keep_polling(client: &Weak<Detached<PolledAdmin>>) {
    while let Some(client) = client.upgrade() {
        client.serve_callbacks();
        drop(client);
        std::thread::sleep(POLL_INTERVAL);
    }
}
