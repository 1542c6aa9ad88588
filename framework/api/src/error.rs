//! Errors, classed by what the runtime does about them.

use std::fmt;

/// The result of a connector's method.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the runtime does about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Back off and try again, for as long as it takes.
    Retry,
    /// Set the record aside as a dead letter. Or, if an operator has asked for something, refuse that.
    Reject,
    /// Stop the task until a person has mended the cause.
    Fail,
}

/// A failure, with a message for the operator. The message is logged: keep secrets out of it.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// A failure that may pass by itself.
    pub fn retry(message: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::Retry, message: message.to_string() }
    }

    /// A fault of the record that a transform was given. Say what is wrong without quoting it.
    pub fn reject(message: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::Reject, message: message.to_string() }
    }

    /// A failure that needs a person. Say what they should do.
    pub fn fail(message: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::Fail, message: message.to_string() }
    }

    /// What the runtime does about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts `context` in front of the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{context}: {}", self.message) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
