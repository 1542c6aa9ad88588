//! Writes Protobuf's wire format as the official libraries do: in field number order, and without
//! implicit defaults. An encoded key therefore keeps its partition.

use protox::prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use shardgate_api::json::{Json, Number, Object};

use super::well_known::WellKnown;
use super::{SIZED, no_groups, scalar, wire_type};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::{MAX_BYTES, deeper, too_large};
use crate::codec::scalar::Raw;
use crate::codec::wire::{put_varint, put_zigzag};

pub(super) fn whole(
    message: &MessageDescriptor,
    json: &Json,
    ignores_unknown: bool,
    out: &mut Vec<u8>,
) -> CodecResult {
    Writer { out, ignores_unknown }.message(message, json, 0)
}

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    ignores_unknown: bool,
}

impl Writer<'_> {
    fn message(&mut self, message: &MessageDescriptor, json: &Json, depth: usize) -> CodecResult {
        match (WellKnown::of(message), json) {
            (Some(known), _) => self.fields(message, &known.expand(json)?, deeper(depth)?),
            (None, Json::Object(object)) => self.fields(message, object, deeper(depth)?),
            (None, _) => Err(CodecError::expected("an object", json)),
        }
    }

    fn fields(
        &mut self,
        message: &MessageDescriptor,
        object: &Object,
        depth: usize,
    ) -> CodecResult {
        let mut given = Vec::new();
        for (name, value) in object.iter() {
            match message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name)) {
                Some(field) if *value == Json::Null && !takes_null(&field) => {}
                Some(field) => given.push((field, name, value)),
                None if self.ignores_unknown => {}
                None => return Err(CodecError::unknown(name)),
            }
        }
        given.sort_by_key(|(field, ..)| field.number());
        let is_given = |field: &FieldDescriptor| given.iter().any(|(other, ..)| other == field);
        if let Some(field) = message.fields().find(|field| field.is_required() && !is_given(field))
        {
            return Err(CodecError::new("is required, and missing").in_field(field.name()));
        }
        for (index, (field, name, value)) in given.iter().enumerate() {
            let oneof = field.containing_oneof();
            let before = &given[if oneof.is_some() { 0 } else { index.saturating_sub(1) }..index];
            let is_rival = |other: &FieldDescriptor| {
                other == field || oneof.is_some() && other.containing_oneof() == oneof
            };
            let written = match before.iter().find(|(other, ..)| is_rival(other)) {
                Some((_, rival, _)) => {
                    Err(CodecError::new(format!("cannot be set together with `{rival}`")))
                }
                None => self.field(field, value, depth),
            };
            written.map_err(|codec_error| codec_error.in_field(name))?;
        }
        Ok(())
    }

    fn field(&mut self, field: &FieldDescriptor, json: &Json, depth: usize) -> CodecResult {
        let (kind, number) = (field.kind(), field.number());
        match (&kind, json) {
            _ if field.is_group() => Err(no_groups()),
            (Kind::Message(entry), Json::Object(entries)) if field.is_map() => {
                let (keys, values) =
                    (entry.map_entry_key_field().kind(), entry.map_entry_value_field().kind());
                entries.iter().try_for_each(|(key, value)| {
                    let name = match (&keys, &**key) {
                        (Kind::Bool, "true" | "false") => (*key == "true").into(),
                        _ => key.clone().into(),
                    };
                    self.tag(number, SIZED);
                    let written = self.sized(|this| {
                        this.tagged(1, &keys, &name, depth)?;
                        this.tagged(2, &values, value, deeper(depth)?)
                    });
                    written.map_err(|codec_error| codec_error.in_field(key))
                })
            }
            _ if field.is_map() => Err(CodecError::expected("an object", json)),
            (_, Json::Array(items)) if field.is_list() => {
                let (depth, is_packed) = (deeper(depth)?, field.is_packed() && !items.is_empty());
                let all = |this: &mut Self| {
                    items.iter().enumerate().try_for_each(|(index, item)| {
                        if !is_packed {
                            this.tag(number, wire_type(&kind));
                        }
                        this.value(&kind, item, depth)
                            .map_err(|codec_error| codec_error.in_item(index))
                    })
                };
                if is_packed {
                    self.tag(number, SIZED);
                    return self.sized(all);
                }
                all(self)
            }
            _ if field.is_list() => Err(CodecError::expected("an array", json)),
            _ => {
                let start = self.out.len();
                self.tag(number, wire_type(&kind));
                let after_tag = self.out.len();
                self.value(&kind, json, depth)?;
                if !field.supports_presence() && self.out[after_tag..].iter().all(|byte| *byte == 0)
                {
                    self.out.truncate(start);
                }
                Ok(())
            }
        }
    }

    fn tagged(&mut self, number: u32, kind: &Kind, json: &Json, depth: usize) -> CodecResult {
        self.tag(number, wire_type(kind));
        self.value(kind, json, depth)
    }

    fn value(&mut self, kind: &Kind, json: &Json, depth: usize) -> CodecResult {
        if self.out.len() > MAX_BYTES {
            return Err(too_large());
        }
        // Protobuf's JSON mapping writes large numbers as strings.
        let number = match (kind, json) {
            (Kind::Message(message), _) => {
                return self.sized(|this| this.message(message, json, depth));
            }
            (Kind::Enum(symbols), Json::String(name)) => {
                let symbol = symbols.get_value_by_name(name);
                Some(
                    i64::from(
                        symbol
                            .ok_or_else(|| CodecError::new("is none of its enum's symbols"))?
                            .number(),
                    )
                    .into(),
                )
            }
            (Kind::String | Kind::Bytes | Kind::Bool, _) => None,
            _ => json.as_str().and_then(Number::parse).map(Json::from),
        };
        match (scalar(kind).to_raw(number.as_ref().unwrap_or(json))?, kind) {
            (Raw::Bool(flag), _) => self.out.push(flag.into()),
            (Raw::Float(float), _) => self.out.extend(float.to_le_bytes()),
            (Raw::Double(float), _) => self.out.extend(float.to_le_bytes()),
            (Raw::Int(int), Kind::Sint32 | Kind::Sint64) => put_zigzag(int, self.out),
            (Raw::Int(int), Kind::Fixed32 | Kind::Sfixed32) => {
                self.out.extend((int as u32).to_le_bytes())
            }
            (Raw::Int(int), Kind::Fixed64 | Kind::Sfixed64) => self.out.extend(int.to_le_bytes()),
            (Raw::Int(int), _) => put_varint(int.cast_unsigned(), self.out),
            (Raw::Bytes(bytes), _) => {
                put_varint(bytes.len() as u64, self.out);
                self.out.extend_from_slice(&bytes);
            }
        }
        Ok(())
    }

    fn tag(&mut self, number: u32, wire: u64) {
        put_varint(u64::from(number) << 3 | wire, self.out);
    }

    /// Calls `write`, and prefixes its output with the length.
    fn sized(&mut self, write: impl FnOnce(&mut Self) -> CodecResult) -> CodecResult {
        let start = self.out.len();
        write(self)?;
        let length = self.out.len() - start;
        put_varint(length as u64, self.out);
        self.out[start..].rotate_left(length);
        Ok(())
    }
}

/// Whether null is a real value for this field. For other fields, null means unset.
fn takes_null(field: &FieldDescriptor) -> bool {
    !field.is_list() && field.kind().as_message().and_then(WellKnown::of) == Some(WellKnown::Value)
}
