//! The Avro codec, and the table of types that its reader and writer share.

mod labels;
mod read;
mod schema;
mod write;

use std::collections::HashMap;

use shardgate_api::json::{Json, Text};
use shardgate_api::schema::Schema;
use shardgate_api::{Bytes, Payload};

use crate::codec::error::CodecResult;
use crate::codec::frame::Framing;
use crate::codec::scalar::Scalar;
use crate::codec::shape::{Expansion, Shape, Slot};
use crate::codec::wire::Input;
use crate::codec::{Codec, CodecOptions, Sources};

/// An index into [`Avro::types`].
type Id = usize;

/// See [`Slot::label`].
type Labels = HashMap<Id, Schema>;

pub(crate) struct Avro {
    types: Vec<Type>,
    root: Id,
    labels: Labels,
    schema: Option<Schema>,
    ignores_unknown: bool,
    /// Whether a record is plain bytes without a length prefix. Confluent's serializers write a
    /// framed record that way if its whole schema is `bytes`.
    omits_length: bool,
}

enum Type {
    Null,
    Scalar(Scalar, Stored),
    /// A decimal whose scale is stored with each value.
    BigDecimal,
    Enum(Vec<Text>),
    Array(Id),
    Map(Id),
    Record(Vec<Field>),
    Union(Union),
}

struct Union {
    branches: Vec<Id>,
    /// The indexes of the branches, in the order in which the writer tries them.
    order: Vec<usize>,
    names: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stored {
    Bool,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    Fixed(usize),
}

struct Field {
    name: Text,
    id: Id,
    /// The default value, in the same JSON form as a record's value.
    default: Option<Json>,
}

impl Avro {
    pub(crate) fn new(sources: &Sources, usage: &CodecOptions) -> Result<Self, String> {
        let (types, root, labels) = schema::parse(sources)?;
        let is_bytes = match types[root] {
            Type::Scalar(scalar, Stored::Bytes) => scalar != Scalar::String,
            ref other => matches!(other, Type::BigDecimal),
        };
        let omits_length = is_bytes && usage.framing == Framing::Confluent;
        let ignores_unknown = usage.ignores_unknown;
        let avro = Self { types, root, labels, schema: None, ignores_unknown, omits_length };
        let schema = avro.slot(root, &mut Expansion::new()).ok().map(|slot| slot.to_schema());
        Ok(Self { schema, ..avro })
    }

    fn is_nullable(&self, id: Id) -> bool {
        match &self.types[id] {
            Type::Union(Union { branches, .. }) => branches.iter().any(|id| self.is_nullable(*id)),
            other => matches!(other, Type::Null),
        }
    }

    fn slot(&self, id: Id, expansion: &mut Expansion<Id>) -> Result<Slot, String> {
        if let Type::Union(Union { branches, .. }) = &self.types[id]
            && let [only] =
                branches.iter().filter(|id| !self.is_nullable(**id)).collect::<Vec<_>>()[..]
        {
            return Ok(Slot { is_optional: self.is_nullable(id), ..self.slot(*only, expansion)? });
        }
        let shape = expansion.enter(id, |expansion| {
            Ok(match &self.types[id] {
                Type::Scalar(scalar, _) => Shape::Scalar(*scalar),
                Type::Enum(_) => Shape::Scalar(Scalar::String),
                Type::Null => Shape::Null,
                Type::Union(union) if union.branches.iter().all(|id| self.is_nullable(*id)) => {
                    Shape::Null
                }
                Type::Union(_) => Shape::Json,
                Type::BigDecimal => Shape::AnyDecimal,
                Type::Array(id) => Shape::List(self.slot(*id, expansion)?.into()),
                Type::Map(id) => Shape::Map(self.slot(*id, expansion)?.into()),
                Type::Record(fields) => {
                    let slots = fields.iter().map(|Field { name, id, default }| {
                        let slot = self.slot(*id, expansion)?;
                        Ok((name.clone(), Slot { default: default.clone(), ..slot }))
                    });
                    Shape::Struct(slots.collect::<Result<_, String>>()?)
                }
            })
        })?;
        Ok(Slot { label: self.labels.get(&id).cloned(), ..Slot::new(shape, self.is_nullable(id)) })
    }
}

impl Codec for Avro {
    fn decode(&self, body: &Bytes) -> CodecResult<Payload> {
        let typed = |json| Payload::from(json).with_schema(self.schema.clone());
        if self.omits_length {
            let mut sized = Vec::new();
            write::put_bytes(body, &mut sized);
            return read::whole(self, &sized.into()).map(typed);
        }
        read::whole(self, body).map(typed)
    }

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> CodecResult {
        let start = out.len();
        write::whole(self, json, out)?;
        if self.omits_length {
            let length = Input(&out[start..]).size()?;
            out.drain(start..out.len() - length);
        }
        Ok(())
    }

    fn schema(&self) -> Option<&Schema> {
        self.schema.as_ref()
    }

    fn accepts_numeric_times(&self) -> bool {
        true
    }

    fn shape(&self) -> Result<Shape, String> {
        self.slot(self.root, &mut Expansion::new()).map(|slot| slot.shape)
    }
}
