//! Classifies the errors of Kinesis calls by how the caller must handle them.

use std::fmt;

use aws_runtime::retries::classifiers::THROTTLING_ERRORS;
use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};
use bytes::Bytes;
use http::Response;
use serde_json::Value;
use shardgate_api::Error;
use shardgate_aws::explain;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Throttled,
    /// Usually a rate limit. RegisterStreamConsumer also reports a full consumer quota this way.
    LimitExceeded,
    ExpiredIterator,
    /// The pagination token of ListShards has expired.
    ExpiredToken,
    NotFound,
    InUse,
    InvalidArgument,
    Denied,
    /// The caller may not use the stream's KMS key.
    KeyDenied,
    /// The call was a dry run, and would have been allowed.
    DryRun,
    /// Any other error: network, internal service errors, credentials, or the state of a KMS key.
    Other,
}

/// The code and the message of an error response in the AWS JSON protocol.
#[derive(Debug)]
pub(crate) struct ErrorResponse {
    pub code: String,
    pub message: String,
}

impl ErrorResponse {
    /// Returns `None` for a response without an error code, such as a proxy's error page.
    pub(crate) fn parse(response: &Response<Bytes>) -> Option<Self> {
        let body: Value = match &response.body()[..] {
            [] => Value::Null,
            json => serde_json::from_slice(json).ok()?,
        };
        let field = |names: &[&str]| names.iter().find_map(|name| body[name].as_str());
        let header = response.headers().get("x-amzn-errortype").and_then(|code| code.to_str().ok());
        // The full form is `NAMESPACE#CODE:URL`.
        let code = header.or_else(|| field(&["code", "__type"]))?;
        let code = code.split_once(':').map_or(code, |(code, _)| code);
        let code = code.split_once('#').map_or(code, |(_, code)| code);
        let message = field(&["message", "Message", "errorMessage"]).unwrap_or_default();
        Some(Self { code: code.to_owned(), message: message.to_owned() })
    }

    pub(crate) fn has_expired_credentials(&self) -> bool {
        matches!(&*self.code, "ExpiredToken" | "ExpiredTokenException")
    }
}

#[derive(Clone, Debug)]
pub(crate) struct CallError {
    pub cause: Cause,
    message: String,
}

impl CallError {
    pub(crate) fn other(message: impl fmt::Display) -> Self {
        Self { cause: Cause::Other, message: message.to_string() }
    }

    pub(crate) fn failed(call: &str, target: &str, detail: &str) -> Self {
        Self::other(format_args!("{call} failed for {target}: {detail}"))
    }

    pub(crate) fn new<E, R>(call: &str, target: &str, error: &SdkError<E, R>) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
        R: fmt::Debug + 'static,
    {
        match error.code() {
            Some(code) => Self::refused(call, target, code, error.message().unwrap_or_default()),
            None => Self::failed(call, target, &explain(error)),
        }
    }

    /// Classifies an error response with the error code `code`.
    pub(crate) fn refused(call: &str, target: &str, code: &str, message: &str) -> Self {
        let cause = match code {
            "LimitExceededException" => Cause::LimitExceeded,
            "KMSThrottlingException" => Cause::Throttled,
            _ if THROTTLING_ERRORS.contains(&code) => Cause::Throttled,
            "ExpiredIteratorException" => Cause::ExpiredIterator,
            "ExpiredNextTokenException" => Cause::ExpiredToken,
            "ResourceNotFoundException" => Cause::NotFound,
            "ResourceInUseException" => Cause::InUse,
            "InvalidArgumentException" | "ValidationException" => Cause::InvalidArgument,
            "AccessDeniedException" => Cause::Denied,
            "KMSAccessDeniedException" => Cause::KeyDenied,
            "DryRunOperationException" => Cause::DryRun,
            _ => Cause::Other,
        };
        // Keep only the first line. A signature error goes on to quote the request, including the
        // session token.
        let detail = format!("{code}: {}", message.lines().next().unwrap_or_default());
        let failed = Self { cause, ..Self::failed(call, target, &detail) };
        match code {
            "AccessDeniedException" => failed.advise(format_args!(
                "Allow `kinesis:{call}`; for another account's stream, in its resource policy too"
            )),
            "KMSAccessDeniedException" if call == "PutRecords" => {
                failed.advise("Allow `kms:GenerateDataKey` on the stream's key")
            }
            "KMSAccessDeniedException" => failed.advise("Allow `kms:Decrypt` on the stream's key"),
            "UnrecognizedClientException"
            | "InvalidSignatureException"
            | "ExpiredTokenException" => failed.advise("Check the AWS credentials"),
            _ => failed,
        }
    }

    /// Whether a shard-level call or PutRecords exceeded a rate limit, and can be retried later.
    pub(crate) fn is_throttling(&self) -> bool {
        matches!(self.cause, Cause::Throttled | Cause::LimitExceeded)
    }

    pub(crate) fn advise(self, advice: impl fmt::Display) -> Self {
        Self { message: format!("{}. {advice}", self.message.trim_end_matches('.')), ..self }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// An invalid argument is permanent. Every other error may be temporary, so it is retried.
impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error.cause {
            Cause::InvalidArgument => Self::fail(error),
            _ => Self::retry(error),
        }
    }
}
