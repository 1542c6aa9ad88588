//! Turns a failed call into one line with the cause and the setting to change.

use std::error::Error;

use object_store::client::HttpError;
use shardgate_aws::{explain, proxy_advice};

/// What the sink was doing.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Listing objects.
    List,
    /// Reading an object.
    Read,
    /// Creating an object.
    Write,
    /// Moving an object.
    Publish,
    /// Deleting an object.
    Delete,
    /// Aborting a multipart upload.
    Abort,
}

impl Action {
    /// The words between "cannot" and the sink's URL.
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::List => "list",
            Self::Read => "read",
            Self::Write => "write to",
            Self::Publish => "publish in",
            Self::Delete => "delete in",
            Self::Abort => "abort an upload in",
        }
    }

    fn permissions(self) -> &'static str {
        match self {
            Self::List => "`s3:ListBucket`",
            Self::Read => "`s3:GetObject`",
            Self::Write => "`s3:PutObject`",
            Self::Publish => "`s3:GetObject`, `s3:PutObject` and `s3:DeleteObject`",
            Self::Delete => "`s3:DeleteObject`",
            Self::Abort => "`s3:AbortMultipartUpload`",
        }
    }
}

/// Describes the cause of `error`, with advice if there is any. `url` is where the request was
/// sent.
///
/// A response body can quote the request with its session token, so only the error code and the
/// first line of the message are kept.
pub(crate) fn describe(action: Action, error: &object_store::Error, url: &str) -> String {
    let text = error.to_string();
    let field = |name| text.split_once(&format!("<{name}>"))?.1.split(['<', '\n']).next();
    let (cause, advice) = match field("Code") {
        Some("NoSuchBucket") => ("the bucket does not exist".into(), None),
        Some(code) => {
            let message = field("Message").unwrap_or_default().trim_end_matches('.');
            (format!("{code}: {message}"), advice(action, code, message))
        }
        // The response to a HEAD request has no body.
        None if matches!(error, object_store::Error::PermissionDenied { .. }) => {
            ("403 Forbidden".into(), advice(action, "AccessDenied", ""))
        }
        // `object_store` drops the body of a redirect, and has no public type for this error.
        None if text.contains("redirect without LOCATION") => {
            ("the bucket is in another region".into(), advice(action, "PermanentRedirect", ""))
        }
        None if is_connection_failure(error) => (explain(error), proxy_advice(url)),
        None => (explain(error), None),
    };
    match advice {
        Some(advice) => format!("{cause}. {advice}"),
        None => cause,
    }
}

fn is_connection_failure(error: &(dyn Error + 'static)) -> bool {
    std::iter::successors(Some(error), |&cause| cause.source()).any(|cause| cause.is::<HttpError>())
}

fn advice(action: Action, code: &str, message: &str) -> Option<String> {
    let creates_object = matches!(action, Action::Write | Action::Publish);
    let message = message.to_lowercase();
    let advice = match code {
        _ if code.starts_with("KMS.") => {
            "Check `encryption.kms_key_id`, and that the key is enabled"
        }
        "AccessDenied" if message.contains("kms:") => {
            "Allow `kms:GenerateDataKey` and `kms:Decrypt` on the key, or change `encryption.kms_key_id`"
        }
        "AccessDenied" if creates_object => {
            return Some(format!(
                "Allow {}. If the bucket's policy demands encryption, set `encryption` to match it",
                action.permissions()
            ));
        }
        "AccessDenied" => return Some(format!("Allow {}", action.permissions())),
        "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken" => {
            "Check the AWS credentials"
        }
        "PermanentRedirect"
        | "AuthorizationHeaderMalformed"
        | "IllegalLocationConstraintException" => "Set `region` to the bucket's region",
        "InvalidRequest" if message.contains("object lock") => "Remove `checksum: none`",
        "NotImplemented" | "InvalidArgument" if action == Action::Write => {
            "If this server does not support checksums, set `checksum: none`. If it does not \
             support encryption, remove `encryption`"
        }
        _ => return None,
    };
    Some(advice.into())
}
