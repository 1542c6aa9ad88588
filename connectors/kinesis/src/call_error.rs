//! Sorts the errors of Kinesis by what a reader does about them.

use std::fmt;

use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_kinesis::types::error::SubscribeToShardEventStreamError as EventError;
use shardgate_api::Error;
use shardgate_aws::explain;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Throttled,
    LimitExceeded,
    ExpiredIterator,
    ExpiredToken,
    NotFound,
    InUse,
    InvalidArgument,
    Denied,
    /// Transport, the service's own failures, credentials and KMS.
    Other,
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

    pub(crate) fn new<E, R>(call: &str, target: &str, error: &SdkError<E, R>) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
        R: fmt::Debug + 'static,
    {
        let cause = match error.code() {
            Some("ProvisionedThroughputExceededException") => Cause::Throttled,
            Some("LimitExceededException") => Cause::LimitExceeded,
            Some("ExpiredIteratorException") => Cause::ExpiredIterator,
            Some("ExpiredNextTokenException") => Cause::ExpiredToken,
            Some("ResourceNotFoundException") => Cause::NotFound,
            Some("ResourceInUseException") => Cause::InUse,
            Some("InvalidArgumentException" | "ValidationException") => Cause::InvalidArgument,
            Some("AccessDeniedException") => Cause::Denied,
            _ => Cause::Other,
        };
        let detail = match error.code() {
            // A signature error quotes the request after its first line, session token included.
            Some(code) => {
                format!(
                    "{code}: {}",
                    error.message().and_then(|m| m.lines().next()).unwrap_or_default()
                )
            }
            None => explain(error),
        };
        let failed = Self { cause, message: format!("{call} failed for {target}: {detail}") };
        match error.code() {
            Some("AccessDeniedException") => failed.advise(format_args!(
                "Allow `kinesis:{call}`; for another account's stream, in its resource policy too"
            )),
            Some("KMSAccessDeniedException") => {
                failed.advise("Allow `kms:Decrypt` on the stream's key")
            }
            Some(
                "UnrecognizedClientException"
                | "InvalidSignatureException"
                | "ExpiredTokenException",
            ) => failed.advise("Check the AWS credentials"),
            _ => failed,
        }
    }

    /// An error inside a subscription has its kind in a header, which the SDK does not give as its code.
    pub(crate) fn in_subscription<R: fmt::Debug + 'static>(
        target: &str,
        error: &SdkError<EventError, R>,
    ) -> Self {
        let failed = Self::new("SubscribeToShard", target, error);
        match error.as_service_error() {
            Some(EventError::ResourceNotFoundException(_)) => {
                Self { cause: Cause::NotFound, ..failed }
            }
            Some(EventError::ResourceInUseException(_)) => Self { cause: Cause::InUse, ..failed }
                .advise(
                    "If this goes on, another application or worker is using the same consumer",
                ),
            _ => failed,
        }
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

/// All but an invalid argument can pass.
impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error.cause {
            Cause::InvalidArgument => Self::fail(error),
            _ => Self::retry(error),
        }
    }
}
