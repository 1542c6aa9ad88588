//! Classifies a response, or the lack of one, for the batching layer.

use std::fmt;
use std::time::Duration;

use shardgate_api::batching::Answer;
use shardgate_api::{Error, Need, NeedKind, Result};
use shardgate_aws::allow;
use shardgate_oauth::Failure;

use crate::message::retry_after;
use crate::{Client, HeaderMap, Request, Response, StatusCode, Url, host_of};

/// Why a request has no response. It displays as the cause, which holds no URL and no secret.
#[derive(Debug)]
pub struct NoResponse {
    host: String,
    cause: String,
    /// Set if the request was never sent, because the token endpoint has asked for less load.
    throttling: Option<Throttling>,
}

#[derive(Debug)]
struct Throttling {
    retry_after: Option<Duration>,
}

impl Throttling {
    fn of(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        let retry_after = retry_after(headers);
        (status == StatusCode::TOO_MANY_REQUESTS || status.as_u16() >= 500 && retry_after.is_some())
            .then_some(Self { retry_after })
    }
}

impl NoResponse {
    pub(crate) fn new(url: &Url, failure: impl Into<Failure>) -> Self {
        let Failure { cause, response } = failure.into();
        let throttling = response.and_then(|response| Throttling::of(response.0, &response.1));
        Self { host: host_of(url), cause, throttling }
    }

    /// The answer that makes the batching layer send the request again.
    pub fn answer(self) -> Answer {
        let cause = format!("cannot reach {}: {}", self.host, self.cause);
        match self.throttling {
            Some(Throttling { retry_after }) => Answer::Throttled(cause, retry_after),
            None => Answer::Failed(cause),
        }
    }
}

impl fmt::Display for NoResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for NoResponse {}

impl Client {
    /// Sends a request of a [`BatchClient`](shardgate_api::batching::BatchClient), and classifies the
    /// response as [`Response::answer`] does.
    pub async fn send_batch(&self, request: Request) -> Result<Answer> {
        let host = host_of(&request.url);
        match self.send(request).await {
            Ok(response) => response.answer(&host),
            Err(failure) => Ok(failure.answer()),
        }
    }

    /// What `shardgate resources` lists for requests to `host`: with `sigv4`, also the role.
    pub fn needs(&self, host: &str, actions: &[&str]) -> Vec<Need> {
        let Some((service, access)) = self.aws_login() else {
            return vec![Need::new(NeedKind::Other, format!("the server at {host}"), actions)];
        };
        let name = format!("the server at {host}, through IAM for `{service}`");
        let mut needs = allow::<&str>(access.role(), []);
        needs.push(Need::new(NeedKind::Other, name, actions));
        needs
    }
}

impl Response {
    /// Names the server and the status, and nothing that the server has written.
    pub fn describe(&self, host: &str) -> String {
        format!("{host} has answered {}", self.status).replace(" <unknown status code>", "")
    }

    /// The usual meaning of the status. One that is neither success, nor transient, nor about the request's
    /// content is an error, so a wrong URL or login makes no dead letters.
    pub fn answer(&self, host: &str) -> Result<Answer> {
        let cause = self.describe(host);
        if let Some(Throttling { retry_after }) = Throttling::of(self.status, &self.headers) {
            return Ok(Answer::Throttled(cause, retry_after));
        }
        let advice = match self.status.as_u16() {
            200..300 => return Ok(Answer::Accepted),
            408 | 500.. => return Ok(Answer::Failed(cause)),
            413 => return Ok(Answer::TooLarge(cause)),
            400 | 414 | 422 | 431 => return Ok(Answer::Refused(cause)),
            300..400 => "Redirects are not followed, so set `url` to the new address",
            401 | 403 => "Check `auth` and its permissions",
            404 | 410 => "Check `url`",
            407 => "Check the proxy's user and password",
            _ => "Check the request's method, headers and format",
        };
        Err(Error::retry(format!("{cause}. {advice}")))
    }
}
