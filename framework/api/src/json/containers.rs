//! Lists and objects. Clones share their contents until one of them is changed.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use indexmap::IndexMap;

use super::{Json, Text};

type Fields = IndexMap<Text, Json, foldhash::fast::RandomState>;

/// A JSON array.
#[derive(Clone, Debug, Default)]
pub struct Array(Arc<Vec<Json>>);

impl Array {
    /// Whether changing it would first copy it.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Deref for Array {
    type Target = Vec<Json>;

    fn deref(&self) -> &Vec<Json> {
        &self.0
    }
}

impl DerefMut for Array {
    fn deref_mut(&mut self) -> &mut Vec<Json> {
        Arc::make_mut(&mut self.0)
    }
}

impl From<Vec<Json>> for Array {
    fn from(items: Vec<Json>) -> Self {
        Self(Arc::new(items))
    }
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

/// A JSON object, in the order in which its fields were added.
#[derive(Clone, Debug, Default)]
pub struct Object(Arc<Fields>);

impl Object {
    /// The number of fields.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no field.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether changing it would first copy it.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// The fields in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Text, &Json)> {
        self.0.iter()
    }

    /// The field at `index` in that order.
    pub fn at(&self, index: usize) -> Option<(&Text, &Json)> {
        self.0.get_index(index)
    }

    /// The field `name`.
    pub fn get(&self, name: &str) -> Option<&Json> {
        self.0.get(name)
    }

    /// The field `name`, to change it.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Json> {
        Arc::make_mut(&mut self.0).get_mut(name)
    }

    /// Replaces a field where it stands, or adds it at the end.
    pub fn insert(&mut self, name: impl Into<Text>, value: impl Into<Json>) {
        Arc::make_mut(&mut self.0).insert(name.into(), value.into());
    }

    /// Takes a field out. The others keep their order.
    pub fn remove(&mut self, name: &str) -> Option<Json> {
        Arc::make_mut(&mut self.0).shift_remove(name)
    }
}

impl FromIterator<(Text, Json)> for Object {
    fn from_iter<I: IntoIterator<Item = (Text, Json)>>(fields: I) -> Self {
        Self(Arc::new(fields.into_iter().collect()))
    }
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.as_slice() == other.0.as_slice()
    }
}

// An expression can nest a value deeper than the stack would follow, so neither drop recurses.

impl Drop for Array {
    fn drop(&mut self) {
        Arc::get_mut(&mut self.0).into_iter().flatten().for_each(dismantle);
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        Arc::get_mut(&mut self.0).into_iter().flat_map(Fields::values_mut).for_each(dismantle);
    }
}

fn dismantle(json: &mut Json) {
    let detach = |json: &mut Json| {
        matches!(json, Json::Array(_) | Json::Object(_)).then(|| std::mem::take(json))
    };
    let (mut next, mut rest) = (detach(json), Vec::new());
    while let Some(mut container) = next.take().or_else(|| rest.pop()) {
        match &mut container {
            Json::Array(array) => {
                rest.extend(Arc::get_mut(&mut array.0).into_iter().flatten().filter_map(detach));
            }
            Json::Object(object) => {
                let values = Arc::get_mut(&mut object.0).into_iter().flat_map(Fields::values_mut);
                rest.extend(values.filter_map(detach));
            }
            _ => {}
        }
    }
}
