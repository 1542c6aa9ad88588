//! The wire: AWS JSON 1.1 over HTTP.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::serve::ListenerExt;
use serde_json::json;
use tokio::sync::oneshot;

use crate::operations::{Answer, Exception, Service};

const CONTENT_TYPE: &str = "application/x-amz-json-1.1";

/// Serves on a thread of its own, so that the caller needs no async runtime and may block.
pub(crate) fn spawn(
    service: Arc<Mutex<Service>>,
    stop: oneshot::Receiver<()>,
) -> std::io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _entered = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?.tap_io(|socket| drop(socket.set_nodelay(true)))
    };
    let routes = Router::new().route("/", post(respond)).with_state(service);
    std::thread::Builder::new().name("fake-kinesis".into()).spawn(move || {
        runtime.spawn(axum::serve(listener, routes).into_future());
        let _ = runtime.block_on(stop);
    })?;
    Ok(address)
}

async fn respond(
    State(service): State<Arc<Mutex<Service>>>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let (status, body) = match answer(&service, &headers, &body) {
        Ok(answer) => {
            let is_cut = answer.is_cut;
            let mut body = answer.encode().into_bytes();
            if is_cut {
                body.truncate(body.len() / 2);
            }
            (StatusCode::OK, body)
        }
        Err(Exception { name, message }) => {
            let is_internal = name.starts_with("InternalFailure");
            let status = if is_internal {
                StatusCode::INTERNAL_SERVER_ERROR
            } else {
                StatusCode::BAD_REQUEST
            };
            (status, json!({ "__type": name, "message": message }).to_string().into_bytes())
        }
    };
    (status, [(header::CONTENT_TYPE, CONTENT_TYPE)], body).into_response()
}

fn answer(service: &Mutex<Service>, headers: &HeaderMap, body: &[u8]) -> Result<Answer, Exception> {
    let text =
        |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if !text("authorization").starts_with("AWS4-HMAC-SHA256 ") {
        return Err(Exception {
            name: "MissingAuthenticationTokenException",
            message: "The request is not signed",
        });
    }
    let request =
        serde_json::from_slice(body).ok().filter(|_| text("content-type") == CONTENT_TYPE);
    let request = request.ok_or(Exception {
        name: "SerializationException",
        message: "The request cannot be read",
    })?;
    let operation = text("x-amz-target").strip_prefix("Kinesis_20131202.").unwrap_or_default();
    service.lock().unwrap_or_else(PoisonError::into_inner).answer(operation, &request)
}
