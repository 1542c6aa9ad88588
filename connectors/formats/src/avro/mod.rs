//! Avro.

mod read;
mod schema;
mod write;

use shardgate_api::json::{Json, Text};
use shardgate_api::{Bytes, Payload};

use crate::codec::{Codec, Sources, Usage};
use crate::misfit::Fit;
use crate::scalar::Scalar;
use crate::shape::{Shape, Slot, Unfolding};

/// An index into [`Avro::types`].
type Id = usize;

pub(crate) struct Avro {
    types: Vec<Type>,
    root: Id,
    ignores_unknown: bool,
}

enum Type {
    Null,
    Scalar(Scalar, Stored),
    /// A decimal that holds its own scale.
    BigDecimal,
    Enum(Vec<Text>),
    Array(Id),
    Map(Id),
    Record(Vec<Field>),
    Union {
        branches: Vec<Id>,
        /// Their indexes, in the order in which a value tries them.
        order: Vec<usize>,
    },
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
    /// In the JSON form that a record would give it.
    default: Option<Json>,
}

impl Avro {
    pub(crate) fn new(sources: &Sources, usage: &Usage) -> Result<Self, String> {
        let (types, root) = schema::parse(sources, usage.only_reads)?;
        Ok(Self { types, root, ignores_unknown: usage.ignores_unknown })
    }

    fn is_nullable(&self, id: Id) -> bool {
        match &self.types[id] {
            Type::Union { branches, .. } => branches.iter().any(|id| self.is_nullable(*id)),
            other => matches!(other, Type::Null),
        }
    }

    fn slot(&self, id: Id, unfolding: &mut Unfolding<Id>) -> Result<Slot, String> {
        let shape =
            unfolding.enter(id, |unfolding| {
                Ok(match &self.types[id] {
                    Type::Scalar(scalar, _) => Shape::Scalar(*scalar),
                    Type::Enum(_) => Shape::Scalar(Scalar::String),
                    Type::Null | Type::BigDecimal => Shape::Json,
                    Type::Array(id) => Shape::List(self.slot(*id, unfolding)?.into()),
                    Type::Map(id) => Shape::Map(self.slot(*id, unfolding)?.into()),
                    Type::Record(fields) => {
                        let slots = fields.iter().map(|Field { name, id, default }| {
                            let slot = self.slot(*id, unfolding)?;
                            Ok((name.clone(), Slot { default: default.clone(), ..slot }))
                        });
                        Shape::Struct(slots.collect::<Result<_, String>>()?)
                    }
                    Type::Union { branches, .. } => {
                        match branches
                            .iter()
                            .filter(|id| !self.is_nullable(**id))
                            .collect::<Vec<_>>()[..]
                        {
                            [only] => self.slot(*only, unfolding)?.shape,
                            _ => Shape::Json,
                        }
                    }
                })
            })?;
        Ok(Slot::new(shape, self.is_nullable(id)))
    }
}

impl Codec for Avro {
    fn decode(&self, body: &Bytes) -> Fit<Payload> {
        read::whole(self, body).map(Payload::from)
    }

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> Fit {
        write::whole(self, json, out)
    }

    fn shape(&self) -> Result<Shape, String> {
        self.slot(self.root, &mut Unfolding::new()).map(|slot| slot.shape)
    }
}
