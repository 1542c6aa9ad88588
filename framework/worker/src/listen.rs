//! Serves HTTP, with limits that keep callers from using up the worker's descriptors.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// Further ones wait in the system's queue.
const MOST_CONNECTIONS: usize = 256;

/// A connection is closed when it takes this long over its next request's headers.
const IDLE: Duration = Duration::from_secs(10);

pub(crate) async fn serve(mut listener: TcpListener, routes: Router) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let (socket, _) = Listener::accept(&mut listener).await;
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE)
            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes.clone()));
        tokio::spawn(async move {
            let _ = connection.await;
            drop(place);
        });
    }
}
