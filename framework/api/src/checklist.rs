//! What `shardgate check` finds.

use std::fmt::Display;
use std::sync::Arc;

use crate::Result;

/// Where a connector notes what it has tried.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Checklist {
    /// The topics that records have unless a transform sets another, as far as the source can tell.
    pub topics: Vec<Arc<str>>,
    /// What was noted so far.
    #[doc(hidden)]
    pub findings: Vec<Finding>,
}

/// One line of a [`Checklist`].
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Finding {
    /// What was tried, such as "list the shards of orders".
    pub action: String,
    /// Why it failed, or what the operator should know.
    pub remark: Option<String>,
    /// Whether the pipeline cannot run like this.
    pub has_failed: bool,
}

impl Checklist {
    /// Notes how `action` went, and returns what it gave.
    pub fn tried<T>(&mut self, action: impl Display, result: Result<T>) -> Option<T> {
        let remark = result.as_ref().err().map(ToString::to_string);
        self.findings.push(Finding {
            action: action.to_string(),
            has_failed: remark.is_some(),
            remark,
        });
        result.ok()
    }

    /// Notes that `action` could not be tried, or works with a drawback.
    pub fn warn(&mut self, action: impl Display, remark: impl Display) {
        let (action, remark) = (action.to_string(), Some(remark.to_string()));
        self.findings.push(Finding { action, remark, has_failed: false });
    }
}
