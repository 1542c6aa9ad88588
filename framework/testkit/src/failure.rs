//! What a suite says when a connector breaks a rule.

use std::any::Any;
use std::fmt;

use shardgate_api::config::ConfigError;

/// The first rule that a connector broke. `unwrap` and `?` print it whole.
pub struct Failure {
    scene: String,
    what: String,
    lesson: &'static str,
}

pub(crate) type Checked<T = ()> = Result<T, Failure>;

pub(crate) fn fail<T>(what: impl Into<String>, lesson: &'static str) -> Checked<T> {
    Err(Failure { scene: String::new(), what: what.into(), lesson })
}

pub(crate) fn unbuilt(error: ConfigError) -> Failure {
    let lesson = "Give the suite a section as a pipeline file has it, with a `type` that the registry knows.";
    Failure { scene: String::new(), what: format!("the section is refused: {error}"), lesson }
}

pub(crate) fn panicked<T>(call: &str, panic: &(dyn Any + Send)) -> Checked<T> {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    fail(
        format!("`{call}` panicked: {text}"),
        "A panic stops the task until a person comes. Any part of a record can be missing or hold \
         any bytes: reject such a record, and return an error for other trouble.",
    )
}

/// Names the circumstances of a failure in `check`.
pub(crate) fn during<T>(
    scene: impl fmt::Display,
    check: impl FnOnce() -> Checked<T>,
) -> Checked<T> {
    check().map_err(|failure| Failure { scene: format!("{scene}: {}", failure.scene), ..failure })
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}.\n{}", self.scene, self.what, self.lesson)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
