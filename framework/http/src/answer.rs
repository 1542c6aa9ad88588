//! Classifies a response for the batching layer.

use shardgate_api::batching::Answer;
use shardgate_api::{Error, Need, NeedKind, Result};
use shardgate_aws::allow;

use crate::{Client, Request, Response, host_of};

impl Client {
    /// Sends a request of a [`BatchClient`](shardgate_api::batching::BatchClient), and classifies the
    /// response as [`Response::answer`] does.
    pub async fn send_batch(&self, request: Request) -> Result<Answer> {
        let host = host_of(&request.url);
        match self.send(request).await {
            Ok(response) => response.answer(&host),
            Err(cause) => Ok(Answer::Failed(format!("cannot reach {host}: {cause}"))),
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
        let (cause, retry_after) = (self.describe(host), self.retry_after());
        let advice = match self.status.as_u16() {
            200..300 => return Ok(Answer::Accepted),
            429 => return Ok(Answer::Throttled(cause, retry_after)),
            500.. if retry_after.is_some() => return Ok(Answer::Throttled(cause, retry_after)),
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
