//! The Protocol Buffers codec. A framed record starts with a list of indexes, which selects its
//! message type within the schema file.

mod built_in;
mod compile;
mod read;
mod well_known;
mod write;

use std::collections::HashMap;
use std::sync::OnceLock;

use protox::prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};
use shardgate_api::json::Json;
use shardgate_api::schema::Schema;
use shardgate_api::{Bytes, Payload};

pub(crate) use self::compile::imports;
use self::well_known::WellKnown;
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::frame::Framing;
use crate::codec::scalar::Scalar;
use crate::codec::shape::{Expansion, Shape, Slot};
use crate::codec::wire::{Input, put_varint, put_zigzag};
use crate::codec::{Codec, CodecOptions, Sources};

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const SIZED: u64 = 2;
const FIXED32: u64 = 5;

/// The maximum length of the index list. No real schema nests its messages this deeply.
const MAX_INDEXES: usize = 128;

pub(crate) struct Protobuf {
    file: FileDescriptor,
    /// The message type for encoding, and for decoding records without a frame.
    message: MessageDescriptor,
    framing: Framing,
    /// The file's message types, sorted by their full names. Glue's frame has an index into this list.
    sorted: Vec<MessageDescriptor>,
    /// The schema of each of those types by its full name, once a record has needed it.
    schemas: HashMap<String, OnceLock<Option<Schema>>>,
    /// Whether map entries count in the indexes. As in Confluent's Java serializer, only messages
    /// that the schema text declares are counted.
    counts_entries: bool,
    ignores_unknown: bool,
}

impl Protobuf {
    pub(crate) fn new(sources: &Sources, usage: &CodecOptions) -> Result<Self, String> {
        let file = compile::file(sources)?;
        let message = match usage.message.as_deref().map(|name| name.trim_start_matches('.')) {
            None => file.messages().next().ok_or("it has no message")?,
            Some(name) => [name.to_owned(), format!("{}.{name}", file.package_name())]
                .iter()
                .filter_map(|name| file.parent_pool().get_message_by_name(name))
                .find(|message| message.parent_file() == file)
                .ok_or_else(|| {
                    let all: Vec<_> = file.messages().map(|each| each.name().to_owned()).collect();
                    format!("it has no such `message`, only {}", all.join(", "))
                })?,
        };
        let all = file.parent_pool().all_messages();
        let mut sorted: Vec<_> = all.filter(|each| each.parent_file() == file).collect();
        sorted.sort_by(|one, other| one.full_name().cmp(other.full_name()));
        Ok(Self {
            schemas: sorted.iter().map(|each| (each.full_name().into(), OnceLock::new())).collect(),
            sorted,
            file,
            message,
            framing: usage.framing,
            counts_entries: compile::declares_entries(&sources.text),
            ignores_unknown: usage.ignores_unknown,
        })
    }

    /// Reads the index list and returns the message type that it selects. Python's serializer
    /// always counts map entries, so both ways of counting are tried.
    fn named_by(&self, input: &mut Input<'_>) -> CodecResult<MessageDescriptor> {
        let count = input.size()?;
        let indexes =
            (0..count.min(MAX_INDEXES)).map(|_| input.size()).collect::<CodecResult<Vec<_>>>()?;
        // An empty list means the first message.
        let (first, rest) = indexes.split_first().unwrap_or((&0, &[]));
        let find = |counts_entries| {
            let outermost = self.file.messages().nth(*first)?;
            let found = rest
                .iter()
                .try_fold(outermost, |parent, index| children(&parent, counts_entries).nth(*index));
            found.filter(|message| !message.is_map_entry())
        };
        find(self.counts_entries).or_else(|| find(!self.counts_entries)).ok_or_else(|| {
            CodecError::new("has message indexes that match no message type of its schema")
        })
    }

    fn schema_of(&self, message: &MessageDescriptor) -> Option<&Schema> {
        let derive = || {
            let shape = shape(Kind::Message(message.clone()), &mut Expansion::new()).ok()?;
            Some(Slot::new(shape, false).to_schema().named(message.full_name()))
        };
        self.schemas.get(message.full_name())?.get_or_init(derive).as_ref()
    }

    /// Returns the index list of `message`, outermost index first.
    fn indexes(&self, message: &MessageDescriptor) -> Vec<usize> {
        let (mut indexes, index) = match message.parent_message() {
            Some(parent) => (
                self.indexes(&parent),
                children(&parent, self.counts_entries).position(|each| each == *message),
            ),
            None => (Vec::new(), self.file.messages().position(|each| each == *message)),
        };
        indexes.extend(index);
        indexes
    }
}

fn children(
    parent: &MessageDescriptor,
    counts_entries: bool,
) -> impl Iterator<Item = MessageDescriptor> {
    parent.child_messages().filter(move |child| counts_entries || !child.is_map_entry())
}

impl Codec for Protobuf {
    fn decode(&self, body: &Bytes) -> CodecResult<Payload> {
        let mut input = Input(body);
        let message = match self.framing {
            Framing::None => self.message.clone(),
            Framing::Confluent => self.named_by(&mut input)?,
            Framing::Glue { .. } => {
                let found =
                    input.varint()?.try_into().ok().and_then(|index: usize| self.sorted.get(index));
                let unknown = || CodecError::new("has a message index that its schema lacks");
                found.ok_or_else(unknown)?.clone()
            }
        };
        let json = read::whole(&message, input, self.ignores_unknown)?;
        Ok(Payload::from(json).with_schema(self.schema_of(&message).cloned()))
    }

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> CodecResult {
        match self.framing {
            Framing::None => {}
            Framing::Confluent => match &self.indexes(&self.message)[..] {
                [0] => out.push(0),
                indexes => {
                    put_zigzag(indexes.len() as i64, out);
                    indexes.iter().for_each(|index| put_zigzag(*index as i64, out));
                }
            },
            Framing::Glue { .. } => {
                let index = self.sorted.iter().position(|each| *each == self.message);
                put_varint(index.unwrap_or_default() as u64, out);
            }
        }
        write::whole(&self.message, json, self.ignores_unknown, out)
    }

    fn schema(&self) -> Option<&Schema> {
        self.schema_of(&self.message)
    }

    fn selector_length(&self, body: &[u8]) -> usize {
        let mut input = Input(body);
        self.named_by(&mut input).map_or(0, |_| body.len() - input.0.len())
    }

    fn shape(&self) -> Result<Shape, String> {
        shape(Kind::Message(self.message.clone()), &mut Expansion::new())
    }
}

/// An enum is stored as its number.
fn scalar(kind: &Kind) -> Scalar {
    match kind {
        Kind::Double => Scalar::Double,
        Kind::Float => Scalar::Float,
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 | Kind::Enum(_) => Scalar::Int32,
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => Scalar::Int64,
        Kind::Uint32 | Kind::Fixed32 => Scalar::Uint32,
        Kind::Uint64 | Kind::Fixed64 => Scalar::Uint64,
        Kind::Bool => Scalar::Bool,
        Kind::String => Scalar::String,
        Kind::Bytes | Kind::Message(_) => Scalar::Bytes(None),
    }
}

fn wire_type(kind: &Kind) -> u64 {
    kind.wire_type() as u64
}

fn no_groups() -> CodecError {
    CodecError::new("is a group, which is not supported")
}

fn shape(kind: Kind, expansion: &mut Expansion<Kind>) -> Result<Shape, String> {
    expansion.enter(kind.clone(), |expansion| match kind {
        Kind::Message(message) => match WellKnown::of(&message) {
            Some(known) => Ok(known.shape(&message)),
            None => {
                let slots = message
                    .fields()
                    .map(|field| Ok((field.name().into(), slot(&field, expansion)?)));
                slots.collect::<Result<_, _>>().map(Shape::Struct)
            }
        },
        Kind::Enum(_) => Ok(Shape::Symbol),
        other => Ok(Shape::Scalar(scalar(&other))),
    })
}

fn slot(field: &FieldDescriptor, expansion: &mut Expansion<Kind>) -> Result<Slot, String> {
    let mut item = |kind| shape(kind, expansion).map(|shape| Box::new(Slot::new(shape, false)));
    let shape = match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            Shape::Map(item(entry.map_entry_value_field().kind())?)
        }
        kind if field.is_list() => Shape::List(item(kind)?),
        kind => item(kind)?.shape,
    };
    let default = read::when_unset(field).ok().flatten();
    Ok(Slot { shape, is_optional: field.supports_presence(), default, label: None })
}
