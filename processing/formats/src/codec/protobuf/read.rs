//! Reads Protobuf's wire format.

use std::collections::BTreeMap;

use protox::prost_reflect::{FieldDescriptor, Kind, MessageDescriptor, Value};
use shardgate_api::json::{Json, Object};

use super::well_known::WellKnown;
use super::{FIXED32, FIXED64, SIZED, VARINT, no_groups, scalar, wire_type};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::{FIELD_BYTES, ITEM_BYTES, Meter};
use crate::codec::scalar::Raw;
use crate::codec::wire::{Input, unzigzag};

pub(super) fn whole(
    message: &MessageDescriptor,
    input: Input<'_>,
    ignores_unknown: bool,
) -> CodecResult<Json> {
    Reader { meter: Meter::default(), ignores_unknown }.message(message, &[input], 0)
}

/// Returns the value of a field that the record does not set, or `None` if the field's absence is
/// significant.
pub(super) fn when_unset(field: &FieldDescriptor) -> CodecResult<Option<Json>> {
    let has_default = field.field_descriptor_proto().default_value.is_some();
    if field.supports_presence() && (!has_default || field.containing_oneof().is_some()) {
        return Ok(None);
    }
    default(field).map(Some)
}

fn default(field: &FieldDescriptor) -> CodecResult<Json> {
    let raw = match field.default_value() {
        Value::List(_) => return Ok(Vec::new().into()),
        Value::Map(_) | Value::Message(_) => return Ok(Object::default().into()),
        Value::Bool(flag) => Raw::Bool(flag),
        Value::I32(int) | Value::EnumNumber(int) => Raw::Int(int.into()),
        Value::I64(int) => Raw::Int(int),
        Value::U32(int) => Raw::Int(int.into()),
        Value::U64(int) => Raw::Int(int.cast_signed()),
        Value::F32(float) => Raw::Float(float),
        Value::F64(float) => Raw::Double(float),
        Value::String(text) => Raw::Bytes(text.into_bytes().into()),
        Value::Bytes(bytes) => Raw::Bytes(bytes.to_vec().into()),
    };
    to_json(&field.kind(), raw)
}

/// An enum number that has no name stays a number.
fn to_json(kind: &Kind, raw: Raw<'_>) -> CodecResult<Json> {
    if let (Kind::Enum(symbols), Raw::Int(number)) = (kind, &raw)
        && let Some(symbol) = symbols.get_value(*number as i32)
    {
        return Ok(symbol.name().into());
    }
    scalar(kind).to_json(raw)
}

fn sized<'a>(input: &mut Input<'a>) -> CodecResult<Input<'a>> {
    let length = input.varint()?.try_into().unwrap_or(usize::MAX);
    input.take(length).map(Input)
}

/// The data read so far for one field of a message.
enum Seen<'a> {
    One(Json),
    /// The occurrences of a message field, which Protobuf merges.
    Parts(Vec<Input<'a>>),
    Items(Vec<Json>),
    Entries(Object),
}

struct Reader {
    meter: Meter,
    ignores_unknown: bool,
}

impl Reader {
    fn message(
        &mut self,
        message: &MessageDescriptor,
        parts: &[Input<'_>],
        depth: usize,
    ) -> CodecResult<Json> {
        let fields = self.fields(message, parts, depth)?;
        Ok(match WellKnown::of(message) {
            Some(known) => known.collapse(fields),
            None => fields.into(),
        })
    }

    fn fields(
        &mut self,
        message: &MessageDescriptor,
        parts: &[Input<'_>],
        depth: usize,
    ) -> CodecResult<Object> {
        let (depth, mut seen) = (self.meter.enter(depth)?, BTreeMap::new());
        for mut input in parts.iter().copied() {
            while !input.0.is_empty() {
                let tag = input.varint()?;
                let (number, wire) = (tag >> 3, tag & 7);
                match number.try_into().ok().and_then(|number| message.get_field(number)) {
                    Some(field) => {
                        let read = self.field(&field, wire, &mut input, &mut seen, depth);
                        read.map_err(|codec_error| codec_error.in_field(field.name()))?;
                    }
                    None => self.skip(number, wire, &mut input)?,
                }
            }
        }
        let mut values = Vec::new();
        for field in message.fields() {
            let value = self.finish(&field, seen.remove(&field.number()), depth);
            let value = value.map_err(|codec_error| codec_error.in_field(field.name()))?;
            values.extend(value.map(|value| (field.name().into(), value)));
        }
        Ok(Object::from_iter(values))
    }

    fn finish(
        &mut self,
        field: &FieldDescriptor,
        seen: Option<Seen<'_>>,
        depth: usize,
    ) -> CodecResult<Option<Json>> {
        let value = match (seen, field.kind()) {
            (Some(Seen::One(value)), _) => value,
            (Some(Seen::Items(items)), _) => items.into(),
            (Some(Seen::Entries(entries)), _) => entries.into(),
            (Some(Seen::Parts(parts)), Kind::Message(message)) => {
                self.message(&message, &parts, depth)?
            }
            _ if field.is_required() => return Err(CodecError::new("is required, and missing")),
            _ => match when_unset(field)? {
                Some(value) => self.meter.take_text(value)?,
                None => return Ok(None),
            },
        };
        if field.is_list() || field.is_map() {
            self.meter.enter(depth)?;
        }
        self.meter.take(FIELD_BYTES + field.name().len()).map(|()| Some(value))
    }

    fn field<'a>(
        &mut self,
        field: &FieldDescriptor,
        wire: u64,
        input: &mut Input<'a>,
        seen: &mut BTreeMap<u32, Seen<'a>>,
        depth: usize,
    ) -> CodecResult {
        let kind = field.kind();
        let is_packed = field.is_list() && wire == SIZED && wire_type(&kind) != SIZED;
        if field.is_group() {
            return Err(no_groups());
        }
        if wire != wire_type(&kind) && !is_packed {
            return Err(CodecError::new(format!(
                "has the wire type {wire}, which its type does not use"
            )));
        }
        if let Some(oneof) = field.containing_oneof() {
            oneof
                .fields()
                .filter(|other| other != field)
                .for_each(|other| drop(seen.remove(&other.number())));
        }
        let so_far = seen.entry(field.number()).or_insert_with(|| match kind {
            _ if field.is_map() => Seen::Entries(Object::default()),
            _ if field.is_list() => Seen::Items(Vec::new()),
            Kind::Message(_) => Seen::Parts(Vec::new()),
            _ => Seen::One(Json::Null),
        });
        match (so_far, &kind) {
            (Seen::Entries(entries), Kind::Message(entry)) => {
                let fields = self.fields(entry, &[sized(input)?], depth)?;
                let mut part =
                    |field: FieldDescriptor| match (fields.get(field.name()), field.kind()) {
                        (Some(value), _) => Ok(value.clone()),
                        (None, Kind::Message(message)) => self.message(&message, &[], depth + 1),
                        (None, _) => default(&field),
                    };
                let key = match part(entry.map_entry_key_field())? {
                    Json::String(text) => text,
                    other => other.to_string().into(),
                };
                entries.insert(key, part(entry.map_entry_value_field())?);
            }
            (Seen::Items(items), _) if is_packed => {
                let mut packed = sized(input)?;
                while !packed.0.is_empty() {
                    self.item(&kind, &mut packed, items, depth)?;
                }
            }
            (Seen::Items(items), _) => self.item(&kind, input, items, depth)?,
            (Seen::Parts(parts), _) => {
                self.meter.take(size_of::<Input<'_>>())?;
                parts.push(sized(input)?);
            }
            (so_far, _) => *so_far = Seen::One(self.value(&kind, input, depth)?),
        }
        Ok(())
    }

    fn item(
        &mut self,
        kind: &Kind,
        input: &mut Input<'_>,
        items: &mut Vec<Json>,
        depth: usize,
    ) -> CodecResult {
        self.meter.take(ITEM_BYTES)?;
        let item =
            crate::codec::limits::deeper(depth).and_then(|depth| self.value(kind, input, depth));
        items.push(item.map_err(|codec_error| codec_error.in_item(items.len()))?);
        Ok(())
    }

    fn value(&mut self, kind: &Kind, input: &mut Input<'_>, depth: usize) -> CodecResult<Json> {
        let raw = match kind {
            Kind::Message(message) => return self.message(message, &[sized(input)?], depth),
            Kind::Double => Raw::Double(f64::from_le_bytes(input.array()?)),
            Kind::Float => Raw::Float(f32::from_le_bytes(input.array()?)),
            Kind::Int32 | Kind::Enum(_) => Raw::Int((input.varint()? as i32).into()),
            Kind::Uint32 => Raw::Int((input.varint()? as u32).into()),
            Kind::Int64 | Kind::Uint64 => Raw::Int(input.varint()?.cast_signed()),
            Kind::Sint32 => Raw::Int(unzigzag(input.varint()? & u64::from(u32::MAX))),
            Kind::Sint64 => Raw::Int(input.zigzag()?),
            Kind::Fixed32 => Raw::Int(u32::from_le_bytes(input.array()?).into()),
            Kind::Sfixed32 => Raw::Int(i32::from_le_bytes(input.array()?).into()),
            Kind::Fixed64 | Kind::Sfixed64 => Raw::Int(i64::from_le_bytes(input.array()?)),
            Kind::Bool => Raw::Bool(input.varint()? != 0),
            Kind::String | Kind::Bytes => Raw::Bytes(sized(input)?.0.into()),
        };
        self.meter.take_text(to_json(kind, raw)?)
    }

    fn skip(&self, number: u64, wire: u64, input: &mut Input<'_>) -> CodecResult {
        match wire {
            _ if number == 0 => Err(CodecError::new("has a field with the number 0")),
            _ if !self.ignores_unknown => Err(CodecError::unknown(&number.to_string())),
            VARINT => input.varint().map(drop),
            FIXED64 => input.take(8).map(drop),
            SIZED => sized(input).map(drop),
            FIXED32 => input.take(4).map(drop),
            _ => {
                Err(CodecError::new(format!("has the wire type {wire}"))
                    .in_field(&number.to_string()))
            }
        }
    }
}
