//! The HTTP server, with limits that keep clients from using up the worker's file descriptors.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

/// Further connections wait in the kernel's accept queue.
const MAX_CONNECTIONS: usize = 256;

/// A connection is closed if its TLS handshake, or the headers of its next request, take longer.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn serve(mut listener: TcpListener, routes: Router, tls: Option<TlsAcceptor>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let (socket, _) = Listener::accept(&mut listener).await;
        let (routes, tls) = (routes.clone(), tls.clone());
        tokio::spawn(async move {
            match tls {
                None => serve_connection(socket, routes).await,
                Some(tls) => {
                    if let Ok(Ok(socket)) = timeout(HEADER_TIMEOUT, tls.accept(socket)).await {
                        serve_connection(socket, routes).await;
                    }
                }
            }
            drop(permit);
        });
    }
}

async fn serve_connection(socket: impl AsyncRead + AsyncWrite + Unpin, routes: Router) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes));
    let _ = connection.await;
}
