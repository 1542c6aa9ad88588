//! JSON arrays and objects. Clones share their contents until one of them is changed.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::fields::Fields;
use super::{Json, MAX_DEPTH, Text};

/// A JSON array.
#[derive(Clone, Debug, Default)]
pub struct Array(Arc<Vec<Json>>);

impl Array {
    /// Whether another clone shares the contents, so that a change would copy them first.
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

    /// Whether the object has no fields.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether another clone shares the contents, so that a change would copy them first.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// The fields in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Text, &Json)> {
        (0..self.len()).map(|index| self.0.at(index).expect("it is in range"))
    }

    /// The field at `index`, in insertion order.
    pub fn at(&self, index: usize) -> Option<(&Text, &Json)> {
        self.0.at(index)
    }

    /// The field `name`.
    pub fn get(&self, name: &str) -> Option<&Json> {
        self.0.at(self.0.find(name)?).map(|(_, value)| value)
    }

    /// The field `name`, mutably.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Json> {
        let index = self.0.find(name)?;
        Some(Arc::make_mut(&mut self.0).value_at(index))
    }

    /// Replaces a field in place, or adds it at the end.
    pub fn insert(&mut self, name: impl Into<Text>, value: impl Into<Json>) {
        Arc::make_mut(&mut self.0).insert(name.into(), value.into());
    }

    /// Removes a field. The other fields keep their order.
    pub fn remove(&mut self, name: &str) -> Option<Json> {
        Arc::make_mut(&mut self.0).remove(name)
    }
}

impl FromIterator<(Text, Json)> for Object {
    fn from_iter<I: IntoIterator<Item = (Text, Json)>>(fields: I) -> Self {
        Self(Arc::new(fields.into_iter().collect()))
    }
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.iter().eq(other.iter())
    }
}

// An expression can nest a value so deeply that a recursive drop would overflow the stack. Beyond
// `MAX_DEPTH`, a drop therefore queues its contents, and the outermost drop frees them.

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static DEFERRED: RefCell<Vec<Json>> = const { RefCell::new(Vec::new()) };
}

impl Drop for Array {
    fn drop(&mut self) {
        if let Some(items) = Arc::get_mut(&mut self.0) {
            drop_contents(std::mem::take(items), |items| items);
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Some(fields) = Arc::get_mut(&mut self.0) {
            drop_contents(std::mem::take(fields), |mut fields| {
                (0..fields.len()).map(|index| std::mem::take(fields.value_at(index))).collect()
            });
        }
    }
}

fn drop_contents<T>(contents: T, into_values: impl FnOnce(T) -> Vec<Json>) {
    let depth = DEPTH.get();
    if depth > MAX_DEPTH {
        return DEFERRED.with_borrow_mut(|all| all.extend(into_values(contents)));
    }
    DEPTH.set(depth + 1);
    drop(contents);
    while depth == 0
        && let Ok(Some(json)) = DEFERRED.try_with(|all| all.borrow_mut().pop())
    {
        drop(json);
    }
    DEPTH.set(depth);
}
