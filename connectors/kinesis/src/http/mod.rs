//! The HTTP clients under the SDK. They let records into memory only when the budget has room.
//!
//! The size of a page or an event is known only from its head. Reserving the largest possible one
//! for every shard would let a few idle ones use up the budget, so the body waits in its connection.

mod events;
mod pages;
mod pool;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aws_smithy_runtime_api::client::http::{
    HttpConnector, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::result::ConnectorError;
use hyper_rustls::builderstates::WantsProtocols1;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector as Tcp;
use jiff::Timestamp;
use rustls::{ClientConfig, RootCertStore};
use shardgate_api::{Budget, Error, Reservation, Result};

/// A response's head, and each piece of its body, must come within this time. An idle subscription
/// has an event every five seconds.
pub(crate) const SILENCE: Duration = Duration::from_secs(15);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// 10 MiB in base64, and 10,000 records' keys and sequence numbers.
const LARGEST_PAGE: usize = 20 << 20;
const LARGEST_BODY: usize = 2 * LARGEST_PAGE;

type Connector = HttpsConnector<Tcp>;

/// One client for calls with a single answer, and one for subscriptions.
pub(crate) fn clients() -> Result<(SharedHttpClient, SharedHttpClient)> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = ClientConfig::builder_with_provider(provider);
    let tls = tls.with_safe_default_protocol_versions().map_err(Error::fail)?;
    // A machine without CA certificates can still use a plain endpoint.
    let tls = tls
        .clone()
        .with_native_roots()
        .unwrap_or_else(|_| tls.with_root_certificates(RootCertStore::empty()))
        .with_no_client_auth();
    let https = || -> HttpsConnectorBuilder<WantsProtocols1> {
        HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http()
    };

    let mut tcp = Tcp::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    Ok((
        shared(pages::Client::new(https().enable_http1().wrap_connector(tcp.clone()))),
        shared(events::Client::new(https().enable_http2().wrap_connector(tcp))),
    ))
}

fn shared(connector: impl HttpConnector + 'static) -> SharedHttpClient {
    let connector = SharedHttpConnector::new(connector);
    http_client_fn(move |_, _| connector.clone())
}

tokio::task_local! {
    static METER: Arc<Meter>;
}

/// Links a reader to the response that the SDK fetches for it.
pub(crate) struct Meter {
    budget: Budget,
    reading: Mutex<Reading>,
}

pub(crate) struct Reading {
    /// That of the page or event read last, until the reader takes it.
    pub reservation: Option<Reservation>,
    /// The last time at which nothing was waiting to be read. What came since is no older.
    pub drained_at: Timestamp,
    pub went_silent: bool,
}

impl Meter {
    pub(crate) fn new(budget: Budget) -> Arc<Self> {
        let reading =
            Reading { reservation: None, drained_at: Timestamp::now(), went_silent: false };
        Arc::new(Self { budget, reading: Mutex::new(reading) })
    }

    /// Runs one SDK call with its response counted against the budget.
    pub(crate) async fn run<T>(self: &Arc<Self>, call: impl Future<Output = T>) -> T {
        METER.scope(Arc::clone(self), call).await
    }

    pub(crate) fn reading(&self) -> MutexGuard<'_, Reading> {
        self.reading.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn current() -> Option<Arc<Self>> {
        METER.try_with(Arc::clone).ok()
    }

    /// Waits for room for a body of `length` bytes, which is in memory together with its records.
    async fn admit(&self, length: usize) {
        self.reading().reservation = None;
        let reservation = self.budget.reserve(2 * length).await;
        self.reading().reservation = Some(reservation);
    }
}

fn broken(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> ConnectorError {
    ConnectorError::io(error.into())
}

fn silent(_: tokio::time::error::Elapsed) -> ConnectorError {
    ConnectorError::timeout(format!("no answer for {SILENCE:?}").into())
}

fn too_large() -> ConnectorError {
    ConnectorError::other("the response is larger than any that Kinesis sends".into(), None)
}
