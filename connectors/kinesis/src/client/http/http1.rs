//! The HTTP/1.1 client for request-response calls.
//!
//! With HTTP/1.1, each unread body waits in its own socket. The SDK's HTTP client cannot be
//! restricted to HTTP/1.1, and a few unread bodies would block its shared HTTP/2 connection.

use std::sync::Arc;
use std::time::Duration;

use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use shardgate_api::{Budget, Reservation};
use tokio::time::{Instant, timeout};

use super::clock::ServiceClock;
use super::{
    Connector, MAX_BODY_BYTES, MAX_PAGE_BYTES, READ_TIMEOUT, for_sdk, io_error, receive,
    reserve_for_body, timed_out, too_large,
};

/// The server may close a connection that has been idle for longer, just as it is reused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// A body of unknown length is read up to this size before memory is reserved. Otherwise every
/// empty page would have to reserve the maximum page size.
const UNRESERVED_BYTES: usize = 64 << 10;

/// Each connection keeps a buffer of up to this size.
const READ_BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Http1Client {
    client: legacy::Client<Connector, SdkBody>,
    pub clock: Arc<ServiceClock>,
}

impl Http1Client {
    pub(super) fn new(connector: Connector) -> Self {
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        builder.http1_max_buf_size(READ_BUFFER_BYTES);
        Self { client: builder.build(connector), clock: Arc::default() }
    }

    /// Sends `request`, and reads the response body once `budget` has room for it. Also returns the
    /// time spent waiting for the budget.
    pub(crate) async fn fetch(
        &self,
        request: Request<SdkBody>,
        budget: Option<&Budget>,
    ) -> Result<(Response<Bytes>, Option<Reservation>, Duration), ConnectorError> {
        let sent = Instant::now();
        let response =
            timeout(READ_TIMEOUT, self.client.request(request)).await.map_err(timed_out)?;
        let (head, mut stream) = response.map_err(io_error)?.into_parts();
        self.clock.observe(&head.headers, sent);
        let mut body = Vec::new();
        let length = match stream.size_hint().exact() {
            Some(length) => Some(length as usize),
            None => read(&mut stream, &mut body, UNRESERVED_BYTES).await?.then_some(body.len()),
        };
        if length.is_some_and(|length| length > MAX_BODY_BYTES) {
            return Err(too_large());
        }
        let began = Instant::now();
        let mut reservation = match budget {
            Some(budget) => Some(reserve_for_body(budget, length.unwrap_or(MAX_PAGE_BYTES)).await),
            None => None,
        };
        let waited = began.elapsed();
        body.reserve_exact(length.unwrap_or(0).saturating_sub(body.len()));
        if !receive(read(&mut stream, &mut body, MAX_BODY_BYTES), reservation.as_mut()).await? {
            return Err(too_large());
        }
        Ok((Response::from_parts(head, body.into()), reservation, waited))
    }
}

/// Reads until the stream ends or `body` exceeds `limit` bytes. Returns whether the stream ended.
async fn read(
    stream: &mut Incoming,
    body: &mut Vec<u8>,
    limit: usize,
) -> Result<bool, ConnectorError> {
    while body.len() <= limit {
        let Some(frame) = timeout(READ_TIMEOUT, stream.frame()).await.map_err(timed_out)? else {
            return Ok(true);
        };
        body.extend_from_slice(&frame.map_err(io_error)?.into_data().unwrap_or_default());
    }
    Ok(false)
}

impl HttpConnector for Http1Client {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let this = self.clone();
        HttpConnectorFuture::new(async move {
            for_sdk(this.fetch(request.try_into_http1x().map_err(io_error)?, None).await?.0)
        })
    }
}
