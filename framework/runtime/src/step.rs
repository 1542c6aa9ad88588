//! One item of a pipeline's `transforms`.

use std::fmt;

use shardgate_api::{Predicate, Transform};

/// A transform in its place.
pub struct Step {
    /// The transform's type.
    pub kind: &'static str,
    /// Unique in the pipeline.
    pub id: String,
    /// Whether the file gives that id. Any other moves when a step of the same type is added or removed.
    pub is_named: bool,
    /// Whether the file says that it [redacts](Transform::redacts).
    pub redacts: bool,
    /// Records that fail it pass the transform by.
    pub when: Option<Condition>,
    /// What it does.
    pub transform: Box<dyn Transform>,
}

/// A step's `when`.
pub struct Condition {
    /// The test.
    pub predicate: Box<dyn Predicate>,
    /// Whether a record must fail the test.
    pub negate: bool,
}

impl Step {
    /// What its state is stored under. The type is part of it, so that no transform is given
    /// another kind's entries. Part of the stored format.
    pub fn state_name(&self) -> String {
        if self.id == self.kind { self.id.clone() } else { format!("{}/{}", self.kind, self.id) }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the transform `{}`", self.id)
    }
}
