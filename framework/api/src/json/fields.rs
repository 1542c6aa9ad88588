//! An object's fields, in insertion order. Most objects are small, so a linear search beats
//! hashing.

use indexmap::IndexMap;

use super::{Json, Text};

const MAX_LINEAR_FIELDS: usize = 24;

#[derive(Clone, Debug)]
pub(super) enum Fields {
    Few(Vec<(Text, Json)>),
    Many(IndexMap<Text, Json, foldhash::fast::RandomState>),
}

impl Default for Fields {
    fn default() -> Self {
        Self::Few(Vec::new())
    }
}

impl Fields {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Few(fields) => fields.len(),
            Self::Many(fields) => fields.len(),
        }
    }

    pub(super) fn find(&self, name: &str) -> Option<usize> {
        match self {
            Self::Few(fields) => fields.iter().position(|(known, _)| known.as_str() == name),
            Self::Many(fields) => fields.get_index_of(name),
        }
    }

    #[inline]
    pub(super) fn at(&self, index: usize) -> Option<(&Text, &Json)> {
        match self {
            Self::Few(fields) => fields.get(index).map(|(name, value)| (name, value)),
            Self::Many(fields) => fields.get_index(index),
        }
    }

    pub(super) fn value_at(&mut self, index: usize) -> &mut Json {
        match self {
            Self::Few(fields) => &mut fields[index].1,
            Self::Many(fields) => &mut fields[index],
        }
    }

    pub(super) fn insert(&mut self, name: Text, value: Json) {
        match self {
            Self::Many(fields) => {
                fields.insert(name, value);
            }
            Self::Few(fields) => {
                match fields.iter().position(|(known, _)| known.as_str() == name.as_str()) {
                    Some(index) => fields[index].1 = value,
                    None if fields.len() < MAX_LINEAR_FIELDS => fields.push((name, value)),
                    None => *self = Self::Many(fields.drain(..).chain([(name, value)]).collect()),
                }
            }
        }
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Json> {
        let index = self.find(name)?;
        match self {
            Self::Few(fields) => Some(fields.remove(index).1),
            Self::Many(fields) => fields.shift_remove_index(index).map(|(_, value)| value),
        }
    }
}

impl FromIterator<(Text, Json)> for Fields {
    fn from_iter<I: IntoIterator<Item = (Text, Json)>>(fields: I) -> Self {
        let fields = fields.into_iter();
        if fields.size_hint().0 > MAX_LINEAR_FIELDS {
            return Self::Many(fields.collect());
        }
        let mut all = Self::Few(Vec::with_capacity(fields.size_hint().0));
        fields.for_each(|(name, value)| all.insert(name, value));
        all
    }
}
