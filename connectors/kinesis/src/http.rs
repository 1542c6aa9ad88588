//! The HTTP client under the SDK, which lets a page into memory only when the budget has room.
//!
//! A page's size is known only from its response's head. Reserving the largest possible page for
//! every call would let a few idle shards use up the budget, so the body waits in its socket instead.

use std::cell::RefCell;
use std::time::Duration;

use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector,
    http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::byte_stream::ByteStream;
use shardgate_api::{Budget, Reservation};
use tokio::time::timeout;

/// A response's head, and each piece of its body, must come within this time.
const SILENCE: Duration = Duration::from_secs(15);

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

/// The client for credential providers.
pub(crate) fn plain_client() -> SharedHttpClient {
    aws_smithy_http_client::Builder::new()
        .tls_provider(Provider::Rustls(CryptoMode::Ring))
        .build_https()
}

/// The client for Kinesis.
pub(crate) fn metering_client(inner: SharedHttpClient) -> SharedHttpClient {
    http_client_fn(move |settings, components| {
        SharedHttpConnector::new(Metering(inner.http_connector(settings, components)))
    })
}

#[derive(Debug)]
struct Metering(SharedHttpConnector);

impl HttpConnector for Metering {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let head = self.0.call(request);
        HttpConnectorFuture::new(async move {
            let mut response = timeout(SILENCE, head).await.map_err(silent)??;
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
        body.extend_from_slice(&piece.map_err(|error| ConnectorError::io(error.into()))?);
        if body.len() > LARGEST_BODY {
            return Err(too_large());
        }
    }
    Ok(SdkBody::from(body))
}

fn silent(_: tokio::time::error::Elapsed) -> ConnectorError {
    ConnectorError::timeout(format!("no answer for {SILENCE:?}").into())
}

fn too_large() -> ConnectorError {
    ConnectorError::other("the response is larger than any that Kinesis sends".into(), None)
}
