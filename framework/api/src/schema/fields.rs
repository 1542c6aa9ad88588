//! The fields of a struct.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Schema;

/// The memory of a field, excluding its name's text and its schema.
const FIELD_BYTES: usize = 64;

/// Names and schemas, in order. If a name is repeated, the last schema wins.
#[derive(Clone, Debug, Default)]
pub struct Fields(IndexMap<Arc<str>, Schema, foldhash::fast::RandomState>);

impl Fields {
    /// The schema of the field `name`.
    pub fn get(&self, name: &str) -> Option<&Schema> {
        self.0.get(name)
    }

    /// The fields in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Arc<str>, &Schema)> {
        self.0.iter()
    }

    /// `name`, sharing the text with the field of that name if there is one.
    pub(super) fn shared_name(&self, name: &str) -> Arc<str> {
        self.0.get_key_value(name).map_or_else(|| name.into(), |(name, _)| Arc::clone(name))
    }

    pub(super) fn memory(&self) -> usize {
        self.iter().map(|(name, field)| FIELD_BYTES + name.len() + field.memory()).sum()
    }
}

impl<N: Into<Arc<str>>> FromIterator<(N, Schema)> for Fields {
    fn from_iter<I: IntoIterator<Item = (N, Schema)>>(fields: I) -> Self {
        Self(fields.into_iter().map(|(name, field)| (name.into(), field)).collect())
    }
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Fields {}

impl Hash for Fields {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.iter().for_each(|field| field.hash(state));
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<(String, Schema)>::deserialize(deserializer).map(Self::from_iter)
    }
}
