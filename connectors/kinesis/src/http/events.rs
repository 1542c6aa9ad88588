//! Subscriptions, over HTTP/2. Nothing is read ahead of the next event but the stream's window, so
//! Kinesis sends only as fast as we take.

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

use super::pool::{Connection, Pool};
use super::{LARGEST_BODY, SILENCE, admit, broken, for_sdk, silent, too_large};

/// An event begins with its length in this many bytes.
const LENGTH_BYTES: usize = 4;

/// Smaller events take nothing from the budget, so that an idle shard never waits for it.
const SMALL_EVENT: usize = 2 << 10;

const LARGEST_ERROR: usize = 64 << 10;

/// The SDK's HTTP client for one call. If that succeeds, the SDK sees an empty body, and the
/// events wait here.
#[derive(Clone, Debug)]
pub(crate) struct Subscriber {
    pool: Arc<Pool>,
    opened: Arc<Mutex<Option<Events>>>,
}

impl Subscriber {
    pub(crate) fn new(pool: Arc<Pool>) -> Self {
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
                (request.try_into_http1x().map_err(broken)?, Timestamp::now());
            let seat = pool.seat(request.uri());
            let response = timeout(SILENCE, send(&pool, &seat, request)).await.map_err(silent);
            let (head, stream) = response.flatten().inspect_err(|_| seat.retire())?.into_parts();

            let mut events = Events { stream, piece: Bytes::new(), seat, drained_at };
            let mut error = Vec::new();
            if head.status.is_success() {
                *opened.lock().unwrap_or_else(PoisonError::into_inner) = Some(events);
            } else {
                events.fill(&mut error, LARGEST_ERROR).await?;
            }
            for_sdk(http::Response::from_parts(head, error.into()))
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

#[derive(Debug)]
pub(crate) struct Events {
    stream: RecvStream,
    /// What is left of the data received last.
    piece: Bytes,
    seat: Arc<Connection>,
    /// The last time at which nothing was waiting to be read. What came since is no older.
    pub drained_at: Timestamp,
}

impl Events {
    /// The next event, once `budget` has room for it. Silence is a timeout.
    pub(crate) async fn next(
        &mut self,
        budget: &Budget,
    ) -> Result<Option<(Message, Option<Reservation>)>, ConnectorError> {
        if self.piece.is_empty() {
            match self.stream.data().now_or_never() {
                Some(piece) => self.piece = self.check(piece)?.unwrap_or_default(),
                None => self.drained_at = Timestamp::now(),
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
        let reservation =
            if length > SMALL_EVENT { Some(admit(budget, length).await) } else { None };
        event.reserve_exact(length.saturating_sub(LENGTH_BYTES));
        self.fill(&mut event, length).await?;
        if event.len() != length {
            return Err(cut());
        }
        Ok(Some((read_message_from(&event[..]).map_err(broken)?, reservation)))
    }

    /// Reads until `buffer` has `length` bytes or the stream ends.
    async fn fill(&mut self, buffer: &mut Vec<u8>, length: usize) -> Result<(), ConnectorError> {
        while buffer.len() < length {
            if self.piece.is_empty() {
                let piece = timeout(SILENCE, self.stream.data()).await.map_err(|elapsed| {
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
