//! JSON arrays and objects. Clones share their contents until one of them is changed.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::fields::Fields;
use super::unparsed::Unparsed;
use super::{Json, MAX_DEPTH, Text};

/// The contents of an array or an object.
#[derive(Clone, Debug)]
enum Contents<T> {
    Parsed(Arc<T>),
    Unparsed(Arc<Unparsed>),
}

/// The parsed form of [`Contents`].
trait Parsed: Clone {
    /// Panics if `json` is of another type.
    fn of(json: &Json) -> &Contents<Self>;
}

impl Parsed for Vec<Json> {
    fn of(json: &Json) -> &Contents<Self> {
        let Json::Array(array) = json else { unreachable!("the text began with a bracket") };
        &array.0
    }
}

impl Parsed for Fields {
    fn of(json: &Json) -> &Contents<Self> {
        let Json::Object(object) = json else { unreachable!("the text began with a brace") };
        &object.0
    }
}

impl<T: Default> Default for Contents<T> {
    fn default() -> Self {
        Self::Parsed(Arc::default())
    }
}

impl<T: Parsed> Contents<T> {
    #[inline]
    fn get(&self) -> &T {
        match self {
            Self::Parsed(parsed) => parsed,
            Self::Unparsed(unparsed) => T::of(unparsed.parsed()).get(),
        }
    }

    fn get_mut(&mut self) -> &mut T {
        match self {
            Self::Parsed(parsed) => Arc::make_mut(parsed),
            Self::Unparsed(unparsed) => {
                *self = T::of(unparsed.parsed()).clone();
                self.get_mut()
            }
        }
    }

    /// The parsed contents, unless they are shared.
    fn get_unique(&mut self) -> Option<&mut T> {
        match self {
            Self::Parsed(parsed) => Arc::get_mut(parsed),
            Self::Unparsed(_) => None,
        }
    }

    fn unparsed(&self) -> Option<&Unparsed> {
        match self {
            Self::Parsed(_) => None,
            Self::Unparsed(unparsed) => Some(unparsed),
        }
    }

    fn is_shared(&self) -> bool {
        match self {
            Self::Parsed(parsed) => Arc::strong_count(parsed) > 1,
            Self::Unparsed(unparsed) => Arc::strong_count(unparsed) > 1,
        }
    }

    fn is_clone_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Parsed(one), Self::Parsed(other)) => Arc::ptr_eq(one, other),
            (Self::Unparsed(one), Self::Unparsed(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }
}

/// A JSON array.
#[derive(Clone, Debug, Default)]
pub struct Array(Contents<Vec<Json>>);

impl Array {
    pub(super) fn from_unparsed(text: Unparsed) -> Self {
        Self(Contents::Unparsed(Arc::new(text)))
    }

    pub(super) fn unparsed(&self) -> Option<&Unparsed> {
        self.0.unparsed()
    }

    /// Whether another clone shares the contents, so that a change would copy them first.
    pub fn is_shared(&self) -> bool {
        self.0.is_shared()
    }
}

impl Json {
    /// Whether both values share their memory. Small numbers, booleans and null never do.
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Array(one), Self::Array(other)) => one.0.is_clone_of(&other.0),
            (Self::Object(one), Self::Object(other)) => one.0.is_clone_of(&other.0),
            (Self::String(one), Self::String(other)) => {
                !one.is_empty() && std::ptr::eq(one.as_str(), other.as_str())
            }
            (Self::Number(one), Self::Number(other)) => {
                one.as_written().zip(other.as_written()).is_some_and(|(a, b)| std::ptr::eq(a, b))
            }
            _ => false,
        }
    }
}

impl Deref for Array {
    type Target = Vec<Json>;

    fn deref(&self) -> &Vec<Json> {
        self.0.get()
    }
}

impl DerefMut for Array {
    fn deref_mut(&mut self) -> &mut Vec<Json> {
        self.0.get_mut()
    }
}

impl From<Vec<Json>> for Array {
    fn from(items: Vec<Json>) -> Self {
        Self(Contents::Parsed(Arc::new(items)))
    }
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        self.0.is_clone_of(&other.0) || **self == **other
    }
}

/// A JSON object, in the order in which its fields were added.
#[derive(Clone, Debug, Default)]
pub struct Object(Contents<Fields>);

impl Object {
    pub(super) fn from_unparsed(text: Unparsed) -> Self {
        Self(Contents::Unparsed(Arc::new(text)))
    }

    pub(super) fn unparsed(&self) -> Option<&Unparsed> {
        self.0.unparsed()
    }

    /// The number of fields.
    pub fn len(&self) -> usize {
        self.0.get().len()
    }

    /// Whether the object has no fields.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether another clone shares the contents, so that a change would copy them first.
    pub fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    /// The fields in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Text, &Json)> {
        let fields = self.0.get();
        (0..fields.len()).map(|index| fields.at(index).expect("it is in range"))
    }

    /// The field at `index`, in insertion order.
    pub fn at(&self, index: usize) -> Option<(&Text, &Json)> {
        self.0.get().at(index)
    }

    /// The field `name`.
    pub fn get(&self, name: &str) -> Option<&Json> {
        let fields = self.0.get();
        fields.at(fields.find(name)?).map(|(_, value)| value)
    }

    /// The field `name`, mutably.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Json> {
        let index = self.0.get().find(name)?;
        Some(self.0.get_mut().value_at(index))
    }

    /// Replaces a field in place, or adds it at the end.
    pub fn insert(&mut self, name: impl Into<Text>, value: impl Into<Json>) {
        self.0.get_mut().insert(name.into(), value.into());
    }

    /// Removes a field. The other fields keep their order.
    pub fn remove(&mut self, name: &str) -> Option<Json> {
        self.0.get_mut().remove(name)
    }
}

impl FromIterator<(Text, Json)> for Object {
    fn from_iter<I: IntoIterator<Item = (Text, Json)>>(fields: I) -> Self {
        Self(Contents::Parsed(Arc::new(fields.into_iter().collect())))
    }
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        self.0.is_clone_of(&other.0) || self.iter().eq(other.iter())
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
        if let Some(items) = self.0.get_unique() {
            drop_contents(std::mem::take(items), |items| items);
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Some(fields) = self.0.get_unique() {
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
