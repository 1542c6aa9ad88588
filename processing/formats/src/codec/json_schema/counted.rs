//! A view of the record that charges each access by the validator to the [`budget`].

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::iter::Map as Mapped;
use std::slice;

use jsonschema::JsonType;
use jsonschema::json::{Array, Json, Node, NodeIdentity, Object, SerdeJson, cmp};
use serde_json::{Map, Number, Value, map};

use super::budget;

/// The cost of asking for a node's identity. The validator caches a result for each identity, so
/// this cost limits the memory of that cache.
const REMEMBER_STEPS: usize = 24;

/// The cost of reading a number. `multipleOf` may need arithmetic on fractions.
const NUMBER_STEPS: usize = 2;

pub(super) struct CountedJson;

impl Json for CountedJson {
    type Node<'a> = Counted<'a, Value>;
    type PreparedKey = String;
    type StringBuffer = ();

    const KEYS_PER_LOOKUP: usize = SerdeJson::KEYS_PER_LOOKUP;
    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.to_owned()
    }

    fn with_string_node<T>((): &mut (), text: &str, call: impl FnOnce(Self::Node<'_>) -> T) -> T {
        SerdeJson::with_string_node(&mut (), text, |value| call(Counted(value)))
    }
}

pub(super) struct Counted<'a, T>(pub &'a T);

impl<T> Clone for Counted<'_, T> {
    fn clone(&self) -> Self {
        Self(self.0)
    }
}

impl<'a, T> Counted<'a, T> {
    fn look(&self) -> &'a T {
        budget::steps(1);
        self.0
    }
}

impl<'a> Node<'a, CountedJson> for Counted<'a, Value> {
    type Object = Counted<'a, Map<String, Value>>;
    type Array = Counted<'a, Vec<Value>>;
    type Number = &'a Number;

    fn as_object(&self) -> Option<Self::Object> {
        self.look().as_object().map(Counted)
    }

    fn as_array(&self) -> Option<Self::Array> {
        self.look().as_array().map(Counted)
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        let text = self.look().as_str()?;
        budget::steps(budget::scan_steps(text));
        Some(Cow::Borrowed(text))
    }

    fn as_number(&self) -> Option<&'a Number> {
        budget::steps(NUMBER_STEPS);
        self.0.as_number()
    }

    fn as_boolean(&self) -> Option<bool> {
        self.look().as_bool()
    }

    fn is_null(&self) -> bool {
        self.look().is_null()
    }

    fn json_type(&self) -> JsonType {
        Node::<SerdeJson>::json_type(&self.look())
    }

    fn equals_value(&self, expected: &Value) -> bool {
        budget::walk(expected);
        cmp::equal(self.0, expected)
    }

    /// The validator calls this once for each error that it builds. Only strings are copied.
    fn to_value(&self) -> Cow<'a, Value> {
        budget::error();
        budget::explanation(self.0.as_str().map_or(0, str::len));
        Cow::Borrowed(self.look())
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Node::<SerdeJson>::identity(&self.look())
    }

    fn container_identity(&self) -> Option<NodeIdentity> {
        let identity = Node::<SerdeJson>::container_identity(&self.look());
        identity.inspect(|_| budget::steps(REMEMBER_STEPS))
    }
}

type Member<'a> = (&'a str, Counted<'a, Value>);

impl<'a> Object<'a, CountedJson> for Counted<'a, Map<String, Value>> {
    type Node = Counted<'a, Value>;
    type MemberName = &'a str;
    type MembersIter = Mapped<map::Iter<'a>, fn((&'a String, &'a Value)) -> Member<'a>>;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, key: &String) -> Option<Self::Node> {
        budget::steps(budget::scan_steps(key));
        Object::<SerdeJson>::get(&self.0, key).map(Counted)
    }

    fn members(&self) -> Self::MembersIter {
        self.0.iter().map(|(name, value)| {
            budget::name(name);
            (name.as_str(), Counted(value))
        })
    }
}

impl<'a> Array<'a, CountedJson> for Counted<'a, Vec<Value>> {
    type Node = Counted<'a, Value>;
    type ElementsIter = Mapped<slice::Iter<'a, Value>, fn(&'a Value) -> Counted<'a, Value>>;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn elements(&self) -> Self::ElementsIter {
        self.0.iter().map(|item| Counted(Counted(item).look()))
    }

    /// Replaces the validator's own check, which hashes numbers as floats. Large integers collide
    /// there, so a record could force a comparison of every pair of items.
    fn is_unique(&self) -> bool {
        let hasher = RandomState::new();
        self.0.iter().for_each(budget::walk);
        let mut hashed: Vec<_> = self.0.iter().map(|item| (hash(&hasher, item), item)).collect();
        hashed.sort_unstable_by_key(|(hash, _)| *hash);
        hashed.chunk_by(|a, b| a.0 == b.0).all(|same| {
            (1..same.len()).all(|at| !same[..at].iter().any(|it| cmp::equal(it.1, same[at].1)))
        })
    }
}

/// Values that are equal in JSON Schema, such as `1` and `1.0`, have the same hash.
fn hash(hasher: &RandomState, value: &Value) -> u64 {
    match value {
        Value::Null => hasher.hash_one(0_u8),
        Value::Bool(flag) => hasher.hash_one((1_u8, flag)),
        Value::Number(number) => {
            let float = number.as_f64().unwrap_or_default();
            let whole = (float.fract() == 0.0 && float.abs() < 1e30).then_some(float as i128);
            match number.as_i128().or(whole) {
                Some(integer) => hasher.hash_one((2_u8, integer)),
                None => hasher.hash_one((3_u8, float.to_bits())),
            }
        }
        Value::String(text) => hasher.hash_one((4_u8, text)),
        Value::Array(items) => items.iter().fold(hasher.hash_one(5_u8), |before, item| {
            hasher.hash_one((6_u8, before, hash(hasher, item)))
        }),
        Value::Object(fields) => {
            let each = fields.iter().map(|(name, it)| hasher.hash_one((name, hash(hasher, it))));
            hasher.hash_one((7_u8, each.fold(0, u64::wrapping_add)))
        }
    }
}
