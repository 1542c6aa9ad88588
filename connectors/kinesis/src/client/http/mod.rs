//! HTTP clients that read records into memory only when the memory budget has room.
//!
//! The size of a page or an event is unknown until its first bytes arrive. Reserving the maximum
//! size for every shard would let a few idle shards use up the budget. So the body stays unread in
//! its connection until memory is reserved for its actual size.

mod clock;
mod event_stream;
mod http1;
mod http2_pool;
mod proxy;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aws_smithy_runtime_api::client::http::{
    HttpConnector, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use hyper_rustls::builderstates::WantsProtocols1;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector as Tcp;
use rustls::{ClientConfig, RootCertStore};
use shardgate_api::{Budget, Reservation};
use tokio::time::timeout;

pub(crate) use self::event_stream::{Events, Subscriber};
pub(crate) use self::http1::Http1Client;
pub(crate) use self::http2_pool::Http2Pool;
use self::proxy::{Dialer, Proxies};

/// The response headers, and each chunk of the body, must arrive within this time. Even an idle
/// subscription receives an event every five seconds.
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(15);

/// A body that takes longer than this to arrive no longer counts against its task's window.
const SLOW_BODY: Duration = Duration::from_millis(25);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// 10 MiB of data in base64, plus the keys and sequence numbers of 10,000 records.
const MAX_PAGE_BYTES: usize = 20 << 20;
const MAX_BODY_BYTES: usize = 2 * MAX_PAGE_BYTES;

type Connector = HttpsConnector<Dialer>;

/// Creates the client for request-response calls, and the connection pool for subscriptions.
pub(crate) fn clients() -> Result<(Http1Client, Http2Pool), rustls::Error> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = ClientConfig::builder_with_provider(provider);
    let tls = tls.with_safe_default_protocol_versions()?;
    // A machine without CA certificates can still use an `http` endpoint.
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
    let dialer = Dialer {
        proxies: Arc::new(Proxies::new(|name| std::env::var(name).ok())),
        to_proxy: https().enable_http1().wrap_connector(tcp.clone()),
        direct: tcp,
    };
    Ok((
        Http1Client::new(https().enable_http1().wrap_connector(dialer.clone())),
        Http2Pool::new(https().enable_http2().wrap_connector(dialer)),
    ))
}

pub(crate) fn sdk_http_client(connector: impl HttpConnector + 'static) -> SharedHttpClient {
    let connector = SharedHttpConnector::new(connector);
    http_client_fn(move |_, _| connector.clone())
}

fn for_sdk(response: http::Response<Bytes>) -> Result<HttpResponse, ConnectorError> {
    response.map(SdkBody::from).try_into().map_err(io_error)
}

/// Reserves memory for a body of `length` bytes. The size is doubled, because the body and its
/// decoded records are in memory at the same time.
async fn reserve_for_body(budget: &Budget, length: usize) -> Reservation {
    budget.reserve(2 * length).await
}

/// Waits for `body`. If that takes long, the bottleneck is the network, not the sink, so more
/// bodies may be read at once.
async fn receive<T>(body: impl Future<Output = T>, reservation: Option<&mut Reservation>) -> T {
    let mut body = pin!(body);
    if let Some(reservation) = reservation {
        match timeout(SLOW_BODY, &mut body).await {
            Ok(received) => return received,
            Err(_) => reservation.leave_window(),
        }
    }
    body.await
}

fn io_error(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> ConnectorError {
    ConnectorError::io(error.into())
}

fn timed_out(_: tokio::time::error::Elapsed) -> ConnectorError {
    ConnectorError::timeout(format!("no response for {READ_TIMEOUT:?}").into())
}

fn too_large() -> ConnectorError {
    ConnectorError::other("the response is larger than any that Kinesis sends".into(), None)
}
