//! Takes librdkafka's callbacks. They run inside `poll`, on the client's own thread.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientContext, Message};
use tracing::{debug, warn};

use crate::errors::ConnectionFailure;
use crate::group::Member;
use crate::pacing::Permit;
use crate::security::Renewal;

/// What the callbacks have said so far.
#[derive(Default)]
pub(crate) struct Reports {
    /// Why a connection last failed. The call that suffers from it reports only a timeout.
    pub connection_error: Option<ConnectionFailure>,
    /// A request to end a transaction got no answer, so it may still be on its way.
    pub has_stray_request: bool,
    /// The first record that was not delivered: its topic and the cause.
    pub undelivered: Option<(String, KafkaError)>,
    /// The offset of the record acknowledged last.
    pub last_offset: i64,
    /// Why the transaction coordinator is not known. Needs the debug context `eos`.
    pub coordinator_error: Option<String>,
    /// The keys of the requests that the brokers take. Needs the debug context `feature`.
    pub offered_requests: BTreeSet<i16>,
    /// The size of the fetch responses so far. Needs the debug context `protocol`.
    pub fetched_bytes: usize,
}

pub struct Callbacks {
    reports: Mutex<Reports>,
    /// Every task has several clients. One of them saying that Kafka is down is enough.
    warns: bool,
    pub(crate) renewal: Option<Renewal>,
    /// `None` for a client that never connects.
    pub(crate) permit: Option<Permit>,
    /// Set for the one consumer that joins the group.
    pub(crate) member: OnceLock<Member>,
}

impl Callbacks {
    pub(crate) fn new(warns: bool, renewal: Option<Renewal>, permit: Option<Permit>) -> Self {
        Self { reports: Mutex::default(), warns, renewal, permit, member: OnceLock::new() }
    }

    pub(crate) fn reports(&self) -> MutexGuard<'_, Reports> {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientContext for Callbacks {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        debug!(target: "librdkafka", facility, "{message}");
        // librdkafka tells these facts only in its log.
        match facility {
            // The client's own errors begin with `_`.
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
            "APIVERSION" => self.reports().offered_requests.extend(request_key(message)),
            "RECV" => self.reports().fetched_bytes += fetch_response_size(message).unwrap_or(0),
            _ => {}
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        debug!(target: "librdkafka", %error, "{reason}");
        let Some(failure) = ConnectionFailure::new(&error, reason) else { return };
        let mut reports = self.reports();
        if self.warns && reports.connection_error.is_none() {
            warn!(error = %failure, "cannot reach a Kafka broker; retrying");
        }
        // A broker that refuses us also hangs up, which says less.
        if failure.is_refusal()
            || !reports.connection_error.as_ref().is_some_and(|f| f.is_refusal())
        {
            reports.connection_error = Some(failure);
        }
    }
}

/// The key in a line such as `ApiKey EndTxn (26) Versions 0..3`.
fn request_key(line: &str) -> Option<i16> {
    line.split_once("ApiKey ")?.1.split_once('(')?.1.split_once(") Versions")?.0.parse().ok()
}

/// The size in a line such as `Received FetchResponse (v16, 1024 bytes, CorrId 7, rtt 0.50ms)`.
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
