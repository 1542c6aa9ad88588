//! Reads the event stream of a subscription over HTTP/2.
//!
//! Only the stream's flow-control window is buffered beyond the current event. So Kinesis sends
//! only as fast as the reader consumes.

use std::sync::{Arc, Mutex, PoisonError};

use aws_smithy_eventstream::frame::read_message_from;
use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::event_stream::Message;
use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use h2::RecvStream;
use jiff::Timestamp;
use shardgate_api::{Budget, Reservation};
use tokio::time::timeout;

use super::http2_pool::{Connection, Http2Pool};
use super::{
    MAX_BODY_BYTES, READ_TIMEOUT, for_sdk, io_error, receive, reserve_for_body, timed_out,
    too_large,
};

/// An event begins with its length in this many bytes.
const LENGTH_BYTES: usize = 4;

/// Events up to this size reserve no memory, so that an idle shard never waits for the budget.
const SMALL_EVENT_BYTES: usize = 2 << 10;

const MAX_ERROR_BYTES: usize = 64 << 10;

/// The SDK's HTTP client for one SubscribeToShard call. If the call succeeds, the SDK sees an empty
/// body, and the caller gets the event stream from `events`.
#[derive(Clone, Debug)]
pub(crate) struct Subscriber {
    pool: Arc<Http2Pool>,
    opened: Arc<Mutex<Option<Events>>>,
}

impl Subscriber {
    pub(crate) fn new(pool: Arc<Http2Pool>) -> Self {
        Self { pool, opened: Arc::default() }
    }

    pub(crate) fn events(&self) -> Option<Events> {
        self.opened.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl HttpConnector for Subscriber {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let Self { pool, opened } = self.clone();
        HttpConnectorFuture::new(async move {
            let (request, drained_at) =
                (request.try_into_http1x().map_err(io_error)?, Timestamp::now());
            let connection = pool.acquire(request.uri());
            let response =
                timeout(READ_TIMEOUT, send(&pool, &connection, request)).await.map_err(timed_out);
            let (head, stream) =
                response.flatten().inspect_err(|_| connection.retire())?.into_parts();

            let mut events = Events { stream, chunk: Bytes::new(), connection, drained_at };
            let mut error = Vec::new();
            if head.status.is_success() {
                *opened.lock().unwrap_or_else(PoisonError::into_inner) = Some(events);
            } else {
                events.fill(&mut error, MAX_ERROR_BYTES).await?;
            }
            for_sdk(http::Response::from_parts(head, error.into()))
        })
    }
}

async fn send(
    pool: &Http2Pool,
    connection: &Connection,
    request: http::Request<SdkBody>,
) -> Result<http::Response<RecvStream>, ConnectorError> {
    let (head, body) = request.into_parts();
    let body = Bytes::copy_from_slice(body.bytes().unwrap_or_default());
    let mut sender = pool.sender(connection).await?;
    let (response, mut stream) =
        sender.send_request(http::Request::from_parts(head, ()), false).map_err(io_error)?;
    stream.send_data(body, true).map_err(io_error)?;
    response.await.map_err(io_error)
}

#[derive(Debug)]
pub(crate) struct Events {
    stream: RecvStream,
    /// The unread part of the last chunk received.
    chunk: Bytes,
    connection: Arc<Connection>,
    /// The last time at which no data was waiting to be read. Later events arrived after this time.
    pub drained_at: Timestamp,
}

impl Events {
    /// Returns the next event once `budget` has room for it. Times out if the stream is silent.
    pub(crate) async fn next(
        &mut self,
        budget: &Budget,
    ) -> Result<Option<(Message, Option<Reservation>)>, ConnectorError> {
        if self.chunk.is_empty() {
            match self.stream.data().now_or_never() {
                Some(chunk) => self.chunk = self.check(chunk)?.unwrap_or_default(),
                None => self.drained_at = Timestamp::now(),
            }
        }
        let mut event = Vec::new();
        self.fill(&mut event, LENGTH_BYTES).await?;
        if event.is_empty() {
            return Ok(None);
        }
        let cut = || io_error("the subscription ended in the middle of an event");
        let length = u32::from_be_bytes(event[..].try_into().map_err(|_| cut())?) as usize;
        if length > MAX_BODY_BYTES {
            return Err(too_large());
        }
        let mut reservation = if length > SMALL_EVENT_BYTES {
            Some(reserve_for_body(budget, length).await)
        } else {
            None
        };
        event.reserve_exact(length.saturating_sub(LENGTH_BYTES));
        receive(self.fill(&mut event, length), reservation.as_mut()).await?;
        if event.len() != length {
            return Err(cut());
        }
        Ok(Some((read_message_from(&event[..]).map_err(io_error)?, reservation)))
    }

    /// Reads until `buffer` has `length` bytes or the stream ends.
    async fn fill(&mut self, buffer: &mut Vec<u8>, length: usize) -> Result<(), ConnectorError> {
        while buffer.len() < length {
            if self.chunk.is_empty() {
                let chunk = timeout(READ_TIMEOUT, self.stream.data()).await.map_err(|elapsed| {
                    self.connection.retire();
                    timed_out(elapsed)
                })?;
                match self.check(chunk)? {
                    Some(chunk) => self.chunk = chunk,
                    None => break,
                }
            }
            let taken = self.chunk.len().min(length - buffer.len());
            buffer.extend_from_slice(&self.chunk[..taken]);
            self.chunk.advance(taken);
            self.stream.flow_control().release_capacity(taken).map_err(io_error)?;
        }
        if self.chunk.is_empty() {
            // Even an empty slice keeps the connection's read buffer alive.
            self.chunk = Bytes::new();
        }
        Ok(())
    }

    fn check(
        &self,
        chunk: Option<Result<Bytes, h2::Error>>,
    ) -> Result<Option<Bytes>, ConnectorError> {
        chunk.transpose().map_err(|error| {
            if !error.is_reset() {
                self.connection.retire();
            }
            io_error(error)
        })
    }
}
