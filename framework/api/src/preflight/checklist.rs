//! The results of `shardgate check`.

use std::fmt::Display;
use std::sync::Arc;

use crate::Result;

/// The list in which a connector records each check that it runs, with the result.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Checklist {
    /// The topics of the source's records, as far as the source knows them. A transform may set
    /// others.
    pub topics: Vec<Arc<str>>,
    /// The results so far.
    #[doc(hidden)]
    pub findings: Vec<Finding>,
}

/// One line of a [`Checklist`].
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Finding {
    /// What was checked, such as "list the shards of orders".
    pub action: String,
    /// Why the check failed, or a warning for the operator.
    pub remark: Option<String>,
    /// Whether the problem prevents the pipeline from running.
    pub has_failed: bool,
}

impl Checklist {
    /// Records whether `action` succeeded. Returns its value if it did.
    pub fn tried<T>(&mut self, action: impl Display, result: Result<T>) -> Option<T> {
        let remark = result.as_ref().err().map(ToString::to_string);
        self.findings.push(Finding {
            action: action.to_string(),
            has_failed: remark.is_some(),
            remark,
        });
        result.ok()
    }

    /// Records a warning: `action` could not be checked, or works with a drawback.
    pub fn warn(&mut self, action: impl Display, remark: impl Display) {
        let (action, remark) = (action.to_string(), Some(remark.to_string()));
        self.findings.push(Finding { action, remark, has_failed: false });
    }
}
