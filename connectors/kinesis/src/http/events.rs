//! Subscriptions, over HTTP/2. The SDK is handed one whole event at a time, and nothing is read
//! ahead of it but the stream's window, so Kinesis sends only as fast as we take.

use std::sync::Arc;

use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use bytes::{Buf, Bytes};
use futures_util::{FutureExt, stream};
use h2::RecvStream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use jiff::Timestamp;
use tokio::time::timeout;

use super::pool::{Connection, Pool};
use super::{Connector, LARGEST_BODY, Meter, SILENCE, broken, silent, too_large};

/// An event begins with its length in this many bytes.
const LENGTH_BYTES: usize = 4;

/// Smaller events take nothing from the budget, so that an idle shard never waits for it.
const SMALL_EVENT: usize = 2 << 10;

const LARGEST_ERROR: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Client(Arc<Pool>);

impl Client {
    pub(super) fn new(connector: Connector) -> Self {
        Self(Arc::new(Pool::new(connector)))
    }
}

impl HttpConnector for Client {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let pool = Arc::clone(&self.0);
        HttpConnectorFuture::new(async move {
            let meter = Meter::current().ok_or_else(|| broken("a subscription needs a meter"))?;
            let request = request.try_into_http1x().map_err(broken)?;
            let seat = pool.seat(request.uri());
            let response = timeout(SILENCE, send(&pool, &seat, request)).await.map_err(silent);
            let (head, stream) = response.flatten().inspect_err(|_| seat.retire())?.into_parts();

            let mut events = Events { stream, piece: Bytes::new(), meter, seat };
            let body = if head.status.is_success() {
                let next = async |mut events: Events| {
                    Ok::<_, ConnectorError>(events.next().await?.map(|e| (Frame::data(e), events)))
                };
                SdkBody::from_body_1_x(StreamBody::new(stream::try_unfold(events, next)))
            } else {
                let mut error = Vec::new();
                events.fill(&mut error, LARGEST_ERROR).await?;
                SdkBody::from(error)
            };
            HttpResponse::try_from(http::Response::from_parts(head, body)).map_err(broken)
        })
    }
}

async fn send(
    pool: &Pool,
    seat: &Connection,
    request: http::Request<SdkBody>,
) -> Result<http::Response<RecvStream>, ConnectorError> {
    let (head, body) = request.into_parts();
    let body = Bytes::copy_from_slice(body.bytes().unwrap_or_default());
    let mut sender = pool.sender(seat).await?;
    let (response, mut stream) =
        sender.send_request(http::Request::from_parts(head, ()), false).map_err(broken)?;
    stream.send_data(body, true).map_err(broken)?;
    response.await.map_err(broken)
}

struct Events {
    stream: RecvStream,
    /// What is left of the data received last.
    piece: Bytes,
    meter: Arc<Meter>,
    seat: Arc<Connection>,
}

impl Events {
    async fn next(&mut self) -> Result<Option<Bytes>, ConnectorError> {
        self.meter.reading().reservation = None;
        if self.piece.is_empty() {
            match self.stream.data().now_or_never() {
                Some(piece) => self.piece = self.check(piece)?.unwrap_or_default(),
                None => self.meter.reading().drained_at = Timestamp::now(),
            }
        }
        let mut event = Vec::new();
        self.fill(&mut event, LENGTH_BYTES).await?;
        if event.is_empty() {
            return Ok(None);
        }
        let cut = || broken("the subscription ended in the middle of an event");
        let length = u32::from_be_bytes(event[..].try_into().map_err(|_| cut())?) as usize;
        if length > LARGEST_BODY {
            return Err(too_large());
        }
        if length > SMALL_EVENT {
            self.meter.admit(length).await;
            event.reserve_exact(length - LENGTH_BYTES);
        }
        self.fill(&mut event, length).await?;
        if event.len() == length { Ok(Some(event.into())) } else { Err(cut()) }
    }

    /// Reads until `buffer` has `length` bytes or the stream ends.
    async fn fill(&mut self, buffer: &mut Vec<u8>, length: usize) -> Result<(), ConnectorError> {
        while buffer.len() < length {
            if self.piece.is_empty() {
                let piece = timeout(SILENCE, self.stream.data()).await.map_err(|elapsed| {
                    self.meter.reading().went_silent = true;
                    self.seat.retire();
                    silent(elapsed)
                })?;
                match self.check(piece)? {
                    Some(piece) => self.piece = piece,
                    None => break,
                }
            }
            let taken = self.piece.len().min(length - buffer.len());
            buffer.extend_from_slice(&self.piece[..taken]);
            self.piece.advance(taken);
            self.stream.flow_control().release_capacity(taken).map_err(broken)?;
        }
        if self.piece.is_empty() {
            // Even an empty slice keeps the connection's read buffer alive.
            self.piece = Bytes::new();
        }
        Ok(())
    }

    fn check(
        &self,
        piece: Option<Result<Bytes, h2::Error>>,
    ) -> Result<Option<Bytes>, ConnectorError> {
        piece.transpose().map_err(|error| {
            if !error.is_reset() {
                self.seat.retire();
            }
            broken(error)
        })
    }
}
