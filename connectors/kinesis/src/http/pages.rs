//! Calls with a single answer, over HTTP/1.1, so that each body waits in a socket of its own. The
//! SDK's client cannot be held to that, and lets a few waiting bodies block a shared connection.

use std::time::Duration;

use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::byte_stream::ByteStream;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::timeout;

use super::{Connector, LARGEST_BODY, LARGEST_PAGE, Meter, SILENCE, broken, silent, too_large};

/// A connection that is idle for longer may be closed just as we use it again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub(super) struct Client(legacy::Client<Connector, SdkBody>);

impl Client {
    pub(super) fn new(connector: Connector) -> Self {
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        Self(builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).build(connector))
    }
}

impl HttpConnector for Client {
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
            if let Some(meter) = Meter::current() {
                meter.admit(length.unwrap_or(LARGEST_PAGE)).await;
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
