//! Handles librdkafka's callbacks. They run inside `poll`, on the thread that polls the client.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientContext, Message};
use tracing::{debug, warn};

use crate::client::errors::ConnectionFailure;
use crate::client::rate_limit::Permit;
use crate::client::security::{ClientLogin, TokenSupply};

/// What the callbacks have reported so far.
#[derive(Default)]
pub(crate) struct Reports {
    /// Why a connection last failed. The affected call itself reports only a timeout.
    pub connection_error: Option<ConnectionFailure>,
    /// Whether an EndTxn request got no response, and so may still reach the broker.
    pub has_stray_request: bool,
    /// The first record that was not delivered: its topic and the cause.
    pub undelivered: Option<(String, KafkaError)>,
    /// The offset of the record acknowledged last.
    pub last_offset: i64,
    /// Why the transaction coordinator is not known. Needs the debug context `eos`.
    pub coordinator_error: Option<String>,
    /// The API keys of the requests that the brokers support. Needs the debug context `feature`.
    pub supported_requests: BTreeSet<i16>,
    /// The size of the fetch responses so far. Needs the debug context `protocol`.
    pub fetched_bytes: usize,
}

/// Receives a consumer's rebalance callbacks, inside `poll`.
pub(crate) trait RebalanceListener: Send + Sync {
    /// Called before librdkafka applies the rebalance, which waits until this method returns.
    fn before(&self, consumer: &BaseConsumer<Callbacks>, rebalance: &Rebalance<'_>);

    /// Called after librdkafka has applied the rebalance.
    fn after(&self, consumer: &BaseConsumer<Callbacks>, rebalance: &Rebalance<'_>);
}

/// The `rdkafka` context of every client that this crate creates.
pub struct Callbacks {
    reports: Mutex<Reports>,
    /// Whether to log a warning when a broker is unreachable. A task has several clients, and one
    /// warning is enough.
    warns: bool,
    pub(crate) token_supply: Option<TokenSupply>,
    pub(crate) login: ClientLogin,
    /// `None` for a client that never connects.
    pub(crate) permit: Option<Permit>,
    /// Set only for the consumer that joins the workers' group.
    pub(crate) member: OnceLock<Box<dyn RebalanceListener>>,
}

impl Callbacks {
    pub(crate) fn new(
        warns: bool,
        token_supply: Option<TokenSupply>,
        permit: Option<Permit>,
    ) -> Self {
        Self {
            reports: Mutex::default(),
            warns,
            token_supply,
            login: ClientLogin::default(),
            permit,
            member: OnceLock::new(),
        }
    }

    pub(crate) fn reports(&self) -> MutexGuard<'_, Reports> {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientContext for Callbacks {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        debug!(target: "librdkafka", facility, "{message}");
        // librdkafka reports these facts only in its log.
        match facility {
            // The names of librdkafka's local errors start with `_`.
            "ENDTXN" if message.contains("EndTxn returned _") => {
                self.reports().has_stray_request = true;
            }
            "TXNCOORD" => {
                if let Some((_, cause)) =
                    message.split_once("Failed to find transaction coordinator: ")
                {
                    self.reports().coordinator_error = Some(cause.to_owned());
                } else if message.contains("Transaction coordinator is broker") {
                    self.reports().coordinator_error = None;
                }
            }
            "APIVERSION" => self.reports().supported_requests.extend(request_key(message)),
            "RECV" => self.reports().fetched_bytes += fetch_response_size(message).unwrap_or(0),
            _ => {}
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        debug!(target: "librdkafka", %error, "{reason}");
        if error.rdkafka_error_code() == Some(Code::Authentication) {
            self.login.note_failure();
        }
        let Some(failure) = ConnectionFailure::new(&error, reason) else { return };
        let mut reports = self.reports();
        let was_refused = reports.connection_error.as_ref().is_some_and(|old| old.is_refusal());
        let is_new = reports.connection_error.is_none() || failure.is_refusal() && !was_refused;
        if self.warns && is_new {
            warn!(error = %failure, "cannot reach a Kafka broker; retrying");
        }
        // A broker that refuses a client also disconnects. Keep the refusal, which explains more.
        if failure.is_refusal() || !was_refused {
            reports.connection_error = Some(failure);
        }
    }
}

/// Parses the API key from a line such as `ApiKey EndTxn (26) Versions 0..3`.
fn request_key(line: &str) -> Option<i16> {
    line.split_once("ApiKey ")?.1.split_once('(')?.1.split_once(") Versions")?.0.parse().ok()
}

/// Parses the size from a line such as `Received FetchResponse (v16, 1024 bytes, CorrId 7, rtt
/// 0.50ms)`.
fn fetch_response_size(line: &str) -> Option<usize> {
    let details = line.split_once("Received FetchResponse (")?.1;
    details.split_once(", ")?.1.split_once(" bytes")?.0.parse().ok()
}

impl ConsumerContext for Callbacks {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        self.member.get().inspect(|member| member.before(consumer, rebalance));
    }

    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        self.member.get().inspect(|member| member.after(consumer, rebalance));
    }
}

impl ProducerContext for Callbacks {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let mut reports = self.reports();
        match result {
            Ok(message) => reports.last_offset = message.offset(),
            Err((error, message)) => {
                reports
                    .undelivered
                    .get_or_insert_with(|| (message.topic().to_owned(), error.clone()));
            }
        }
    }
}
