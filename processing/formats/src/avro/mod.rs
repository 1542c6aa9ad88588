//! The Avro codec, and the table of types that its reader and writer share.

mod read;
mod schema;
mod write;

use shardgate_api::json::{Json, Text};
use shardgate_api::{Bytes, Payload};

use crate::codec::{Codec, Sources, Usage};
use crate::misfit::Fit;
use crate::scalar::Scalar;
use crate::shape::{Shape, Slot, Unfolding};
use crate::wire::Input;

/// An index into [`Avro::types`].
type Id = usize;

pub(crate) struct Avro {
    types: Vec<Type>,
    root: Id,
    ignores_unknown: bool,
    /// Whether a record is plain bytes without a length prefix. Confluent's serializers write a
    /// framed record that way if its whole schema is `bytes`.
    is_bare: bool,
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
    pub(crate) fn new(sources: &Sources, usage: &Usage) -> Result<Self, String> {
        let (types, root) = schema::parse(sources)?;
        let is_bytes = match types[root] {
            Type::Scalar(scalar, Stored::Bytes) => scalar != Scalar::String,
            ref other => matches!(other, Type::BigDecimal),
        };
        let is_bare = is_bytes && usage.is_framed;
        Ok(Self { types, root, ignores_unknown: usage.ignores_unknown, is_bare })
    }

    fn is_nullable(&self, id: Id) -> bool {
        match &self.types[id] {
            Type::Union(Union { branches, .. }) => branches.iter().any(|id| self.is_nullable(*id)),
            other => matches!(other, Type::Null),
        }
    }

    fn slot(&self, id: Id, unfolding: &mut Unfolding<Id>) -> Result<Slot, String> {
        if let Type::Union(Union { branches, .. }) = &self.types[id]
            && let [only] =
                branches.iter().filter(|id| !self.is_nullable(**id)).collect::<Vec<_>>()[..]
        {
            return Ok(Slot::new(self.slot(*only, unfolding)?.shape, self.is_nullable(id)));
        }
        let shape = unfolding.enter(id, |unfolding| {
            Ok(match &self.types[id] {
                Type::Scalar(scalar, _) => Shape::Scalar(*scalar),
                Type::Enum(_) => Shape::Scalar(Scalar::String),
                Type::Null | Type::BigDecimal | Type::Union(_) => Shape::Json,
                Type::Array(id) => Shape::List(self.slot(*id, unfolding)?.into()),
                Type::Map(id) => Shape::Map(self.slot(*id, unfolding)?.into()),
                Type::Record(fields) => {
                    let slots = fields.iter().map(|Field { name, id, default }| {
                        let slot = self.slot(*id, unfolding)?;
                        Ok((name.clone(), Slot { default: default.clone(), ..slot }))
                    });
                    Shape::Struct(slots.collect::<Result<_, String>>()?)
                }
            })
        })?;
        Ok(Slot::new(shape, self.is_nullable(id)))
    }
}

impl Codec for Avro {
    fn decode(&self, body: &Bytes) -> Fit<Payload> {
        if self.is_bare {
            let mut sized = Vec::new();
            write::put_bytes(body, &mut sized);
            return read::whole(self, &sized.into()).map(Payload::from);
        }
        read::whole(self, body).map(Payload::from)
    }

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> Fit {
        let start = out.len();
        write::whole(self, json, out)?;
        if self.is_bare {
            let length = Input(&out[start..]).size()?;
            out.drain(start..out.len() - length);
        }
        Ok(())
    }

    fn takes_counts(&self) -> bool {
        true
    }

    fn shape(&self) -> Result<Shape, String> {
        self.slot(self.root, &mut Unfolding::new()).map(|slot| slot.shape)
    }
}
