//! Serves HTTP/1.1 and HTTP/2 on one port, without TLS.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, DATE, HeaderValue};
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::{Request, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::oneshot;

use crate::faults::Call;
use crate::identity::Caller;
use crate::service::{Reply, Service};
use crate::subscription::Subscription;
use crate::wire::{Exception, frame, header, invalid, refuse};

const JSON: &str = "application/x-amz-json-1.1";

/// The limit on HTTP/2 streams per connection. Further subscriptions on the same connection hang.
const STREAMS_PER_CONNECTION: u32 = 5;

type Body = UnsyncBoxBody<Bytes, Infallible>;
type Response = hyper::Response<Body>;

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
        tokio::net::TcpListener::from_std(listener)?
    };
    runtime.spawn(async move {
        loop {
            let Ok((socket, _)) = listener.accept().await else { continue };
            let _ = socket.set_nodelay(true);
            let service = Arc::clone(&service);
            tokio::spawn(async move {
                let mut server = auto::Builder::new(TokioExecutor::new());
                server.http2().max_concurrent_streams(STREAMS_PER_CONNECTION);
                let respond = service_fn(|request| respond(Arc::clone(&service), request));
                let _ = server.serve_connection(TokioIo::new(socket), respond).await;
            });
        }
    });
    std::thread::Builder::new()
        .name("fake-kinesis".into())
        .spawn(move || runtime.block_on(stop))?;
    Ok(address)
}

async fn respond(
    service: Arc<Mutex<Service>>,
    request: Request<Incoming>,
) -> Result<Response, Infallible> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, 16 << 20).collect().await.unwrap_or_default().to_bytes();
    let mut locked = service.lock().unwrap_or_else(PoisonError::into_inner);
    locked.http2_calls += usize::from(head.version == Version::HTTP_2);
    if header(&head, "content-type").starts_with("application/x-www-form-urlencoded") {
        return Ok(sts(&mut locked, &head, &body));
    }
    let reply = kinesis(&mut locked, &head, &body);
    let (is_chunked, date) = (locked.omits_content_length, Timestamp::now() - locked.clock_offset);
    drop(locked);
    let mut response = match reply {
        Ok(Reply::Answer(answer)) => {
            let mut body = answer.encode().into_bytes();
            body.truncate(body.len() / if answer.is_cut { 2 } else { 1 });
            if is_chunked { chunked(body) } else { whole(StatusCode::OK, JSON, body) }
        }
        Ok(Reply::Events(subscription)) => events(subscription, service),
        Err(Exception { name, message }) => {
            let is_internal = name.starts_with("InternalFailure");
            let status = if is_internal {
                StatusCode::INTERNAL_SERVER_ERROR
            } else {
                StatusCode::BAD_REQUEST
            };
            whole(status, JSON, json!({ "__type": name, "message": message }).to_string())
        }
    };
    let date = date.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
    response.headers_mut().insert(DATE, date.parse().expect("a date is ASCII"));
    Ok(response)
}

fn authenticate(
    service: &mut Service,
    head: &Parts,
    body: &[u8],
    name: &str,
) -> Result<Caller, Exception> {
    let caller =
        service.identities.authenticate(head, body, name, Timestamp::now() - service.clock_offset);
    caller.inspect_err(|exception| service.count_refusal(exception))
}

fn kinesis(service: &mut Service, head: &Parts, body: &[u8]) -> Result<Reply, Exception> {
    let caller = authenticate(service, head, body, "kinesis")?;
    let request =
        serde_json::from_slice(body).ok().filter(|_| header(head, "content-type") == JSON);
    let Some(request) = request else {
        return refuse("SerializationException", "The request cannot be read");
    };
    let operation =
        header(head, "x-amz-target").strip_prefix("Kinesis_20131202.").unwrap_or_default();
    if operation == "SubscribeToShard" && head.version != Version::HTTP_2 {
        return invalid("SubscribeToShard needs HTTP/2");
    }
    service.answer(operation, &request, &caller)
}

fn sts(service: &mut Service, head: &Parts, form: &[u8]) -> Response {
    let assumed = authenticate(service, head, form, "sts").and_then(|caller| {
        service.note(Call::AssumeRole, None)?;
        service.assume_role(form, &caller)
    });
    match assumed {
        Ok(answer) => whole(StatusCode::OK, "text/xml", answer),
        Err(Exception { name, message }) => {
            let error = format!("<Error><Code>{name}</Code><Message>{message}</Message></Error>");
            whole(
                StatusCode::FORBIDDEN,
                "text/xml",
                format!("<ErrorResponse>{error}</ErrorResponse>"),
            )
        }
    }
}

fn events(subscription: Subscription, service: Arc<Mutex<Service>>) -> Response {
    let events = stream::unfold((subscription, service), async |(mut subscription, service)| {
        Some((subscription.next(&service).await?, (subscription, service)))
    });
    let frames = stream::iter([frame("event", "initial-response", "{}")]).chain(events);
    let body = StreamBody::new(frames.map(|frame| Ok(Frame::data(frame.into()))));
    response(StatusCode::OK, "application/vnd.amazon.eventstream", Body::new(body))
}

fn chunked(body: Vec<u8>) -> Response {
    let chunks = StreamBody::new(stream::iter([Ok(Frame::data(body.into()))]));
    response(StatusCode::OK, JSON, Body::new(chunks))
}

fn whole(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    response(status, content_type, Body::new(Full::new(body.into())))
}

fn response(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
