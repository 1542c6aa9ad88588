//! Protocol Buffers. In a frame, a list of indexes names the record's message within its file.

mod compile;
mod known;
mod read;
mod write;

use protox::prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};
use shardgate_api::json::Json;
use shardgate_api::{Bytes, Payload};

pub(crate) use self::compile::imports;
use self::known::Known;
use crate::codec::{Codec, Sources, Usage};
use crate::misfit::{Fit, Misfit};
use crate::scalar::Scalar;
use crate::shape::{Shape, Slot, Unfolding};
use crate::wire::{Input, put_zigzag};

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const SIZED: u64 = 2;
const FIXED32: u64 = 5;

pub(crate) struct Protobuf {
    file: FileDescriptor,
    /// The one that is written, and that a record without a frame is.
    message: MessageDescriptor,
    is_framed: bool,
    ignores_unknown: bool,
}

impl Protobuf {
    pub(crate) fn new(sources: &Sources, usage: &Usage) -> Result<Self, String> {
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
        Ok(Self {
            file,
            message,
            is_framed: usage.is_framed,
            ignores_unknown: usage.ignores_unknown,
        })
    }

    fn named_by(&self, input: &mut Input<'_>) -> Fit<MessageDescriptor> {
        let unknown = || Misfit::new("has message indexes that name no message of its schema");
        // An empty list stands for the first message.
        let count = input.size()?;
        let first = if count == 0 { 0 } else { input.size()? };
        let mut message = self.file.messages().nth(first).ok_or_else(unknown)?;
        for _ in 1..count {
            let child = message.child_messages().nth(input.size()?);
            message = child.ok_or_else(unknown)?;
        }
        Ok(message)
    }
}

impl Codec for Protobuf {
    fn decode(&self, body: &Bytes) -> Fit<Payload> {
        let mut input = Input(body);
        let message =
            if self.is_framed { self.named_by(&mut input)? } else { self.message.clone() };
        read::whole(&message, input, self.ignores_unknown).map(Payload::from)
    }

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> Fit {
        // A descriptor's path has the number of a list before each index.
        match self.message.path() {
            _ if !self.is_framed => {}
            [_, 0] => out.push(0),
            path => {
                put_zigzag(path.len() as i64 / 2, out);
                path.iter().skip(1).step_by(2).for_each(|index| put_zigzag((*index).into(), out));
            }
        }
        write::whole(&self.message, json, self.ignores_unknown, out)
    }

    fn shape(&self) -> Result<Shape, String> {
        shape(Kind::Message(self.message.clone()), &mut Unfolding::new())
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

fn no_groups() -> Misfit {
    Misfit::new("is a group, which is not supported")
}

fn shape(kind: Kind, unfolding: &mut Unfolding<Kind>) -> Result<Shape, String> {
    unfolding.enter(kind.clone(), |unfolding| match kind {
        Kind::Message(message) => match Known::of(&message) {
            Some(known) => Ok(known.shape(&message)),
            None => {
                let slots = message
                    .fields()
                    .map(|field| Ok((field.name().into(), slot(&field, unfolding)?)));
                slots.collect::<Result<_, _>>().map(Shape::Struct)
            }
        },
        Kind::Enum(_) => Ok(Shape::Scalar(Scalar::String)),
        other => Ok(Shape::Scalar(scalar(&other))),
    })
}

fn slot(field: &FieldDescriptor, unfolding: &mut Unfolding<Kind>) -> Result<Slot, String> {
    let mut item = |kind| shape(kind, unfolding).map(|shape| Box::new(Slot::new(shape, false)));
    let shape = match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            Shape::Map(item(entry.map_entry_value_field().kind())?)
        }
        kind if field.is_list() => Shape::List(item(kind)?),
        kind => item(kind)?.shape,
    };
    let default = read::when_unset(field).ok().flatten();
    Ok(Slot { shape, is_optional: field.supports_presence(), default })
}
