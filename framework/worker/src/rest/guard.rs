//! Middleware for every API request: authentication, a concurrency limit, a timeout, and the format
//! of errors.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::reply::ApiError;
use crate::cluster::Node;

/// The same request timeout as Kafka Connect's.
const TIMEOUT: Duration = Duration::from_secs(90);

/// Limits concurrent requests. Each holds a body in memory, and some start Kafka clients.
static REQUEST_PERMITS: Semaphore = Semaphore::const_new(128);

pub(super) async fn guard(State(node): State<Arc<Node>>, request: Request, next: Next) -> Response {
    let api = &node.worker.api;
    let permit = REQUEST_PERMITS.try_acquire();
    let refusal = match &api.token {
        _ if request.uri().path().trim_end_matches('/') == "/health" => None,
        Some(token) if !has_token(request.headers(), token.expose().trim()) => Some(ApiError::new(
            401,
            "The token is missing or wrong. Send it as a bearer token or as the password of any user",
        )),
        None if !api.insecure && !is_for_loopback(request.headers()) => Some(ApiError::new(
            403,
            "Without `api.token` or `api.insecure`, only requests for localhost or an IP address are accepted",
        )),
        _ if !api.insecure && is_from_another_site(request.headers()) => {
            Some(ApiError::new(403, "Requests from other sites' pages are refused"))
        }
        _ if permit.is_err() => {
            Some(ApiError::new(429, "128 requests are already in progress; try again later"))
        }
        _ => None,
    };
    let mut response = match refusal {
        Some(refusal) => refusal.into_response(),
        None => tokio::time::timeout(TIMEOUT, next.run(request))
            .await
            .unwrap_or_else(|_| ApiError::new(500, "Request timed out").into_response()),
    };
    let code = response.status();
    if code == 401 {
        response.headers_mut().insert(
            header::WWW_AUTHENTICATE,
            HeaderValue::from_static(r#"Basic realm="shardgate""#),
        );
    }
    // Convert the router's own errors to Kafka Connect's format.
    if code.is_client_error()
        && response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_none_or(|kind| kind != "application/json")
    {
        return ApiError::new(code.as_u16(), format!("HTTP {code}")).into_response();
    }
    response
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Accepts a bearer token or a Basic password, because Kafka Connect's clients support only the
/// latter.
fn has_token(headers: &HeaderMap, token: &str) -> bool {
    let given =
        text(headers, header::AUTHORIZATION).and_then(|value| match value.split_once(' ')? {
            (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => {
                Some(token.trim().to_owned())
            }
            (scheme, pair) if scheme.eq_ignore_ascii_case("basic") => {
                let pair =
                    String::from_utf8(base64_simd::STANDARD.decode_to_vec(pair.trim()).ok()?)
                        .ok()?;
                Some(pair.split_once(':')?.1.to_owned())
            }
            _ => None,
        });
    // Compare digests, so that the comparison's timing reveals nothing about the token.
    given.is_some_and(|given| Sha256::digest(given) == Sha256::digest(token))
}

/// Guards against DNS rebinding: a web page can point its own host name at loopback, and then call
/// the API as its own origin.
fn is_for_loopback(headers: &HeaderMap) -> bool {
    text(headers, header::HOST).is_none_or(|host| {
        host.parse::<Authority>().is_ok_and(|authority| {
            let host = authority.host();
            host.eq_ignore_ascii_case("localhost")
                || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        })
    })
}

fn is_from_another_site(headers: &HeaderMap) -> bool {
    let origin = text(headers, header::ORIGIN);
    origin.is_some_and(|origin| {
        origin.split_once("://").map(|(_, host)| host) != text(headers, header::HOST)
    })
}
