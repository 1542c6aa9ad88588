//! What a schema says of its records' JSON, as far as columns can hold it.

use shardgate_api::json::{Json, Text};

use crate::scalar::Scalar;

/// What lies deeper is kept as JSON.
const MAX_DEPTH: usize = 32;
const MOST_SLOTS: usize = 2000;

pub(crate) enum Shape {
    Scalar(Scalar),
    /// An enum's symbol, or a number that has none.
    Symbol,
    /// A union of several types, a type within itself, or one without fields.
    Json,
    List(Box<Slot>),
    Map(Box<Slot>),
    Struct(Vec<(Text, Slot)>),
}

pub(crate) struct Slot {
    pub shape: Shape,
    pub is_optional: bool,
    pub default: Option<Json>,
}

impl Slot {
    pub(crate) fn new(shape: Shape, is_optional: bool) -> Self {
        Self { shape, is_optional, default: None }
    }
}

/// Keeps the unfolding of a schema finite. `T` tells its types apart.
pub(crate) struct Unfolding<T> {
    within: Vec<T>,
    slots: usize,
}

impl<T: PartialEq> Unfolding<T> {
    pub(crate) fn new() -> Self {
        Self { within: Vec::new(), slots: 0 }
    }

    /// The shape that `unfold` gives to the type `id`, unless that lies within itself.
    pub(crate) fn enter(
        &mut self,
        id: T,
        unfold: impl FnOnce(&mut Self) -> Result<Shape, String>,
    ) -> Result<Shape, String> {
        self.slots += 1;
        if self.slots > MOST_SLOTS {
            return Err(format!("it has more than {MOST_SLOTS} fields, counting nested ones"));
        }
        if self.within.len() == MAX_DEPTH || self.within.contains(&id) {
            return Ok(Shape::Json);
        }
        self.within.push(id);
        let shape = unfold(self)?;
        self.within.pop();
        Ok(if matches!(&shape, Shape::Struct(fields) if fields.is_empty()) {
            Shape::Json
        } else {
            shape
        })
    }
}
