//! One item of a pipeline's `transforms`.

use std::fmt;

use shardgate_api::{Predicate, Transform};

/// A transform, with the settings of its item in the pipeline's `transforms`.
pub struct Step {
    /// The transform's type.
    pub kind: &'static str,
    /// Unique in the pipeline.
    pub id: String,
    /// Whether the file sets the id. A default id changes when a step of the same type is added or
    /// removed.
    pub is_named: bool,
    /// Whether the file says that it [redacts](Transform::redacts).
    pub redacts: bool,
    /// Records that do not meet this condition skip the transform.
    pub when: Option<Condition>,
    /// The transform itself.
    pub transform: Box<dyn Transform>,
}

/// A step's `when`.
pub struct Condition {
    /// The condition to evaluate.
    pub predicate: Box<dyn Predicate>,
    /// Whether the result is inverted.
    pub negate: bool,
}

impl Step {
    /// The name under which its state is stored. The name includes the type, so that a transform never
    /// receives the entries of another type. Part of the stored format.
    pub fn state_name(&self) -> String {
        if self.id == self.kind { self.id.clone() } else { format!("{}/{}", self.kind, self.id) }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the transform `{}`", self.id)
    }
}
