//! The HTTP client under the SDK, which lets a page into memory only when the budget has room.
//!
//! A page's size is known only from its response's head. Reserving the largest possible page for
//! every call would let a few idle shards use up the budget, so the body waits in its socket instead.
//!
//! That needs HTTP/1.1, which the SDK's own client cannot be held to. Under HTTP/2 all calls share
//! one connection, and a few waiting bodies would fill its window and block those being read.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::byte_stream::ByteStream;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::{ClientConfig, RootCertStore};
use shardgate_api::{Budget, Error, Reservation, Result};
use tokio::time::timeout;

/// A response's head, and each piece of its body, must come within this time.
const SILENCE: Duration = Duration::from_secs(15);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// A connection that is idle for longer may be closed just as we use it again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// 10 MiB in base64, and 10,000 records' keys and sequence numbers.
const LARGEST_PAGE: usize = 20 << 20;
const LARGEST_BODY: usize = 2 * LARGEST_PAGE;

tokio::task_local! {
    static METER: Meter;
}

struct Meter {
    budget: Budget,
    reservation: RefCell<Option<Reservation>>,
}

/// Runs one SDK call with its response counted against `budget`.
pub(crate) async fn metered<T>(
    budget: &Budget,
    call: impl Future<Output = T>,
) -> (T, Option<Reservation>) {
    let meter = Meter { budget: budget.clone(), reservation: RefCell::new(None) };
    METER.scope(meter, async { (call.await, METER.with(|meter| meter.reservation.take())) }).await
}

pub(crate) fn client() -> Result<SharedHttpClient> {
    let tls = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ));
    let tls = tls.with_safe_default_protocol_versions().map_err(Error::fail)?;
    // A machine without CA certificates can still use a plain endpoint.
    let tls = tls
        .clone()
        .with_native_roots()
        .unwrap_or_else(|_| tls.with_root_certificates(RootCertStore::empty()));

    let mut tcp = legacy::connect::HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let https = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
    let client = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(https.https_or_http().enable_http1().wrap_connector(tcp));
    let connector = SharedHttpConnector::new(Metering(client));
    Ok(http_client_fn(move |_, _| connector.clone()))
}

#[derive(Debug)]
struct Metering(Client<HttpsConnector<legacy::connect::HttpConnector>, SdkBody>);

impl HttpConnector for Metering {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let head = request.try_into_http1x().map(|request| self.0.request(request));
        HttpConnectorFuture::new(async move {
            let response =
                timeout(SILENCE, head.map_err(broken)?).await.map_err(silent)?.map_err(broken)?;
            let mut response =
                HttpResponse::try_from(response.map(SdkBody::from_body_1_x)).map_err(broken)?;
            let length =
                response.headers().get("content-length").and_then(|text| text.parse().ok());
            if length.is_some_and(|length| length > LARGEST_BODY) {
                return Err(too_large());
            }
            if let Ok(budget) = METER.try_with(|meter| meter.budget.clone()) {
                // The body and the records decoded from it are in memory together.
                let reservation = budget.reserve(2 * length.unwrap_or(LARGEST_PAGE)).await;
                METER.with(|meter| meter.reservation.replace(Some(reservation)));
            }
            *response.body_mut() = read_body(&mut response, length.unwrap_or(0)).await?;
            Ok(response)
        })
    }
}

async fn read_body(
    response: &mut HttpResponse,
    capacity: usize,
) -> Result<SdkBody, ConnectorError> {
    let mut stream = ByteStream::new(response.take_body());
    let mut body = Vec::with_capacity(capacity);
    while let Some(piece) = timeout(SILENCE, stream.next()).await.map_err(silent)? {
        body.extend_from_slice(&piece.map_err(broken)?);
        if body.len() > LARGEST_BODY {
            return Err(too_large());
        }
    }
    Ok(SdkBody::from(body))
}

fn broken(error: impl std::error::Error + Send + Sync + 'static) -> ConnectorError {
    ConnectorError::io(error.into())
}

fn silent(_: tokio::time::error::Elapsed) -> ConnectorError {
    ConnectorError::timeout(format!("no answer for {SILENCE:?}").into())
}

fn too_large() -> ConnectorError {
    ConnectorError::other("the response is larger than any that Kinesis sends".into(), None)
}
