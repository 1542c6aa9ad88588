//! The one client through which a process asks a cluster about its topics, and creates them.

mod creation;
mod groups;
mod spec;
mod topics;

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::types::RDKafkaApiKey as Request;
use shardgate_api::{Error, Result, without_deadline};
use tokio::sync::Semaphore;

pub(crate) use self::spec::Purpose;
pub use self::spec::TopicSpec;
pub(crate) use self::topics::{Presence, TopicSettings};
use crate::Connection;
use crate::blocking::call_blocking;
use crate::client::{AnyClient, Detached};
use crate::context::Callbacks;
use crate::errors::{no_thread, no_transactions, unreachable};
use crate::native::{self, Answer};

/// Short enough that an unreachable cluster is named within ten seconds.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

/// Each call blocks a thread.
const CALLS_AT_ONCE: usize = 64;

/// How many brokers are tried, one after another, before the cluster counts as unreachable.
const BROKERS_TRIED: usize = 3;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// It is a producer, because the Rust client's admin type cannot be polled for the cause of a failure.
pub(crate) type AdminClient = BaseProducer<Callbacks>;

struct Polled {
    client: AdminClient,
    /// Held while callbacks are served, so that whoever takes it next sees all that they reported.
    serving: Mutex<()>,
    /// The broker that answered last. Asking it again needs no new connection.
    last_broker: AtomicI32,
}

impl Polled {
    /// The ids of the brokers that are up, beginning with one that has just answered.
    fn brokers(&self) -> Answer<Vec<i32>> {
        let mut known = native::cluster::known_brokers(&self.client, TIMEOUT);
        let last = self.last_broker.load(Ordering::Relaxed);
        fastrand::shuffle(&mut known);
        known.sort_by_key(|id| *id != last);
        known.truncate(BROKERS_TRIED);
        let timeout = if known.len() > 1 { TIMEOUT / 2 } else { TIMEOUT };
        let mut failure = Code::BrokerTransportFailure.into();
        for broker in known {
            match native::cluster::live_brokers(&self.client, broker, timeout) {
                Ok(mut live) => {
                    self.last_broker.store(broker, Ordering::Relaxed);
                    live.retain(|other| *other != broker);
                    live.insert(0, broker);
                    return Ok(live);
                }
                Err(refusal) => failure = refusal,
            }
        }
        Err(failure)
    }

    fn serve_callbacks(&self) {
        let _serving = self.serving.lock().unwrap_or_else(PoisonError::into_inner);
        self.client.renew_token();
        // The client sends no records, so this counts only waiting events.
        while self.client.in_flight_count() > 0 {
            self.client.poll(Duration::ZERO);
        }
    }
}

type Handle = Arc<Detached<Polled>>;

/// The admin client of one cluster. It is created on first use.
pub(crate) struct SharedAdmin {
    client: tokio::sync::Mutex<Option<Handle>>,
    calls: Arc<Semaphore>,
    /// Held while a topic is created or grown. MSK Serverless takes two such requests a second.
    changing_topics: tokio::sync::Mutex<()>,
    /// Whether the cluster has refused the optional settings of a compacted topic.
    refuses_tuning: AtomicBool,
}

impl Default for SharedAdmin {
    fn default() -> Self {
        Self {
            client: tokio::sync::Mutex::default(),
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            changing_topics: tokio::sync::Mutex::default(),
            refuses_tuning: AtomicBool::new(false),
        }
    }
}

impl Connection {
    /// Runs a blocking `call` with the admin client and the ids of the brokers that are up, of which
    /// there is at least one. The outer error says that the cluster cannot be reached.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&AdminClient, &[i32]) -> Answer<T> + Send + 'static,
    ) -> Result<Answer<T>> {
        let shared = &self.shared.admin;
        let admin = self.admin_client().await?;
        let (used, address) = (Arc::clone(&admin), self.brokers().to_owned());
        let ask = move || {
            admin.client.renew_token();
            let brokers = admin.brokers();
            admin.serve_callbacks();
            let mut reports = admin.client.context().reports();
            let brokers = brokers.map_err(|refusal| {
                unreachable(&address, reports.connection_error.as_ref(), refusal.code)
            })?;
            reports.connection_error = None;
            drop(reports);
            Ok(call(&admin.client, &brokers))
        };
        let answer: Result<Answer<T>> =
            call_blocking(&shared.calls, ask).await.and_then(|answer| answer);
        let is_answered = answer.as_ref().is_ok_and(|answer| {
            answer.as_ref().err().is_none_or(|refusal| refusal.code != Code::OperationTimedOut)
        });
        if !is_answered {
            // A new client reads its certificates again, and leaves a dead connection behind.
            without_deadline(shared.client.lock())
                .await
                .take_if(|current| Arc::ptr_eq(current, &used));
        }
        answer
    }

    async fn admin_client(&self) -> Result<Handle> {
        // An expired token is named here. The client would only time out.
        self.renewal().await?;
        let mut current = without_deadline(self.shared.admin.client.lock()).await;
        if let Some(client) = &*current {
            return Ok(Arc::clone(client));
        }
        let mut blueprint = self.blueprint().await?;
        // Only this debug context tells which requests the brokers take.
        blueprint.add_debug_context("feature");
        let client = blueprint.create(false)?;
        let client = Arc::new(Detached::new(Polled {
            client,
            serving: Mutex::default(),
            last_broker: AtomicI32::new(-1),
        }));
        let polled = Arc::downgrade(&client);
        let thread = std::thread::Builder::new().name("kafka-admin".into());
        thread.spawn(move || keep_polling(&polled)).map_err(no_thread)?;
        Ok(Arc::clone(current.insert(client)))
    }

    /// Asks for the id of the Kafka cluster.
    pub async fn cluster_id(&self) -> Option<String> {
        let id = self.ask(|admin, _| Ok(admin.client().fetch_cluster_id(TIMEOUT))).await;
        id.ok()?.ok()?
    }

    /// Fails if the brokers say that they do not take one of the requests of a transaction.
    pub(crate) async fn require_transactions(&self) -> Result<()> {
        self.require(&[Request::InitProducerId, Request::AddPartitionsToTxn, Request::EndTxn]).await
    }

    /// Fails if the brokers say that they take no idempotent writes, on which transactions build.
    pub(crate) async fn require_idempotence(&self) -> Result<()> {
        self.require(&[Request::InitProducerId]).await
    }

    async fn require(&self, requests: &[Request]) -> Result<()> {
        let offered = self.ask(|admin, _| Ok(admin.context().reports().offered_requests.clone()));
        let offered = offered.await?.unwrap_or_default();
        match requests.iter().find(|request| !offered.contains(&i16::from(**request))) {
            Some(lacking) if !offered.is_empty() => Err(Error::fail(no_transactions(
                self.brokers(),
                format_args!("its brokers do not take the request {lacking:?}"),
            ))),
            _ => Ok(()),
        }
    }
}

/// Renews the client's token and serves its callbacks until it is dropped.
fn keep_polling(client: &Weak<Detached<Polled>>) {
    while let Some(client) = client.upgrade() {
        client.serve_callbacks();
        drop(client);
        std::thread::sleep(POLL_INTERVAL);
    }
}
