//! HTTP/2 connections, each shared by a few subscriptions.
//!
//! hyper's pool keeps one connection per host, and queues the requests beyond the server's limit on
//! streams. Subscriptions last minutes, so those would starve.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use aws_smithy_runtime_api::client::result::ConnectorError;
use bytes::Bytes;
use h2::Ping;
use h2::client::SendRequest;
use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tower_service::Service;

use super::{Connector, io_error};

/// How much Kinesis may send ahead for one shard. These bytes are outside the memory budget. The
/// window also limits a subscription to this much per round trip, which allows a shard's full rate
/// up to a round trip of about 45 ms.
const STREAM_WINDOW: u32 = 128 << 10;

/// Limits how many subscriptions fail when one connection breaks.
const MAX_STREAMS: usize = 32;

/// Larger than all stream windows together, so that an unread stream cannot block another.
const CONNECTION_WINDOW: u32 = 4 * MAX_STREAMS as u32 * STREAM_WINDOW;

#[derive(Debug)]
pub(crate) struct Http2Pool {
    connector: Connector,
    connections: Mutex<Vec<Weak<Connection>>>,
    /// How many streams the server last allowed on a connection.
    streams: AtomicUsize,
}

/// Each holder of the `Arc<Connection>` uses one stream. The connection closes when the last holder
/// drops it.
#[derive(Debug)]
pub(super) struct Connection {
    uri: Uri,
    /// The sender, and the task that drives the socket.
    open: OnceCell<(SendRequest<Bytes>, JoinSet<()>)>,
    is_retired: AtomicBool,
}

impl Connection {
    /// Opens no more streams on this connection, because it may be dead.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }
}

impl Http2Pool {
    pub(super) fn new(connector: Connector) -> Self {
        Self { connector, connections: Mutex::default(), streams: AtomicUsize::new(1) }
    }

    /// Returns a connection with room for one more stream. The connection may not be open yet.
    pub(super) fn acquire(&self, uri: &Uri) -> Arc<Connection> {
        let mut connections = self.connections.lock().unwrap_or_else(PoisonError::into_inner);
        connections.retain(|connection| connection.strong_count() > 0);
        let streams = self.streams.load(Relaxed);
        let with_room = connections.iter().filter(|connection| connection.strong_count() < streams);
        let usable = with_room
            .filter_map(Weak::upgrade)
            .find(|connection| connection.uri == *uri && !connection.is_retired.load(Relaxed));
        usable.unwrap_or_else(|| {
            let connection = Arc::new(Connection {
                uri: uri.clone(),
                open: OnceCell::new(),
                is_retired: AtomicBool::new(false),
            });
            connections.push(Arc::downgrade(&connection));
            connection
        })
    }

    pub(super) async fn sender(
        &self,
        connection: &Connection,
    ) -> Result<SendRequest<Bytes>, ConnectorError> {
        let (sender, _) = connection.open.get_or_try_init(|| self.connect(&connection.uri)).await?;
        self.streams.store(sender.current_max_send_streams().clamp(1, MAX_STREAMS), Relaxed);
        sender.clone().ready().await.map_err(io_error)
    }

    async fn connect(
        &self,
        uri: &Uri,
    ) -> Result<(SendRequest<Bytes>, JoinSet<()>), ConnectorError> {
        let socket = self.connector.clone().call(uri.clone()).await.map_err(io_error)?;
        let mut builder = h2::client::Builder::new();
        builder
            .enable_push(false)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let (sender, mut connection) =
            builder.handshake(TokioIo::new(socket)).await.map_err(io_error)?;
        let pings = connection.ping_pong();
        let mut driver = JoinSet::new();
        driver.spawn(async move { drop(connection.await) });
        // Wait for a ping's response. The server's settings, including its stream limit, arrive
        // before it.
        if let Some(mut pings) = pings {
            let pong = pings.ping(Ping::opaque()).await;
            pong.map_err(|error| {
                io_error(format!("the connection broke, or the endpoint lacks HTTP/2: {error}"))
            })?;
        }
        Ok((sender, driver))
    }
}
