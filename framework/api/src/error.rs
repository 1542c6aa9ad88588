//! The error type of connectors. An error's kind decides what the runtime does about it.

use std::fmt;
use std::sync::Arc;

/// The result of a connector's method.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What the runtime does about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Back off and try again, without a limit on attempts.
    Retry,
    /// Send the record to the dead-letter queue. If the error concerns an operator's request, refuse
    /// the request.
    Reject,
    /// Stop the task until an operator has fixed the cause.
    Fail,
}

/// An error with a kind, a message for the operator, and optionally the error that caused it.
///
/// `Display` shows only the message, so the message must be complete without the source. The message
/// is logged, so keep secrets out of it.
///
/// ```
/// use std::error::Error as _;
/// use std::io;
///
/// let cause = io::Error::other("the disk is full");
/// let error = shardgate_api::Error::retry(&cause).with_source(cause).context("cannot write");
/// assert_eq!(error.to_string(), "cannot write: the disk is full");
/// assert!(error.clone().source().is_some_and(|source| source.is::<io::Error>()));
/// ```
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    /// A thin pointer, which keeps every `Result` on the path of a record small.
    source: Option<Arc<Cause>>,
}

impl Error {
    fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into(), source: None }
    }

    /// A transient error, which may go away without intervention.
    pub fn retry(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Retry, message)
    }

    /// An error in the record that a transform was given. Say what is wrong without quoting the record.
    pub fn reject(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Reject, message)
    }

    /// An error that an operator must fix. Say what the operator should do.
    pub fn fail(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Fail, message)
    }

    /// What the runtime does about this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Attaches the cause, which [`std::error::Error::source`] then returns. The message is unchanged.
    #[must_use]
    pub fn with_source(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { source: Some(Arc::new(source.into())), ..self }
    }

    /// Puts `context` in front of the message. The kind and the source are unchanged.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message).into(), ..self }
    }
}

/// Leaves out the source, which may quote data that the message withholds on purpose.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("kind", &self.kind).field("message", &self.message).finish()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let cause: &Cause = self.source.as_deref()?;
        Some(cause.as_ref())
    }
}
