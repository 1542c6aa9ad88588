//! The report of a rule that a connector has broken.

use std::any::Any;
use std::fmt;

use shardgate_api::config::ConfigError;

/// The first rule that a connector broke. `unwrap` and `?` print the full explanation.
pub struct Failure {
    scenario: String,
    what: String,
    advice: &'static str,
}

pub(crate) type Checked<T = ()> = Result<T, Failure>;

pub(crate) fn fail<T>(what: impl Into<String>, advice: &'static str) -> Checked<T> {
    Err(Failure { scenario: String::new(), what: what.into(), advice })
}

pub(crate) fn build_failure(error: ConfigError) -> Failure {
    let advice = "Pass the section as it would appear in a pipeline file, with a `type` that the registry knows.";
    Failure { scenario: String::new(), what: format!("the section is refused: {error}"), advice }
}

pub(crate) fn panicked<T>(call: &str, panic: &(dyn Any + Send)) -> Checked<T> {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    fail(
        format!("`{call}` panicked: {text}"),
        "A panic stops the task until an operator restarts it. Any part of a record can be missing or hold \
         any bytes: reject such a record, and return an error for any other problem.",
    )
}

/// Runs `check`, and adds the scenario to its failure.
pub(crate) fn during<T>(
    scenario: impl fmt::Display,
    check: impl FnOnce() -> Checked<T>,
) -> Checked<T> {
    check().map_err(|failure| Failure {
        scenario: format!("{scenario}: {}", failure.scenario),
        ..failure
    })
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}.\n{}", self.scenario, self.what, self.advice)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
