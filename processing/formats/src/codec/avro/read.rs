//! Reads Avro's binary encoding.

use shardgate_api::Bytes;
use shardgate_api::json::{Json, Object, Text};

use super::{Avro, Id, Stored, Type, Union};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::{FIELD_BYTES, ITEM_BYTES, Meter};
use crate::codec::scalar::{Raw, Scalar, decimal, not_utf8};
use crate::codec::wire::Input;

pub(super) fn whole(avro: &Avro, body: &Bytes) -> CodecResult<Json> {
    let mut reader = Reader { avro, body, input: Input(body), meter: Meter::default() };
    let json = reader.value(avro.root, 0)?;
    match reader.input.0.len() {
        0 => Ok(json),
        left => Err(CodecError::new(format!("has {left} bytes more than its schema describes"))),
    }
}

struct Reader<'a> {
    avro: &'a Avro,
    body: &'a Bytes,
    input: Input<'a>,
    meter: Meter,
}

impl<'a> Reader<'a> {
    fn value(&mut self, id: Id, depth: usize) -> CodecResult<Json> {
        Ok(match &self.avro.types[id] {
            Type::Null => Json::Null,
            Type::Scalar(Scalar::String, _) => self.text()?.into(),
            Type::Scalar(scalar, stored) => self.scalar(*scalar, *stored)?,
            Type::BigDecimal => {
                let mut inner = Input(self.bytes()?);
                let length = inner.size()?;
                let json = decimal::show(inner.take(length)?, inner.zigzag()?)?;
                self.meter.take_text(json)?
            }
            Type::Enum(symbols) => {
                let symbol = symbols.get(self.input.size()?);
                let symbol = symbol
                    .ok_or_else(|| CodecError::new("has an index past its enum's symbols"))?;
                self.meter.take_text(symbol.clone().into())?
            }
            Type::Union(Union { branches, .. }) => {
                let branch = branches.get(self.input.size()?);
                self.value(
                    *branch
                        .ok_or_else(|| CodecError::new("has an index past its union's types"))?,
                    depth,
                )?
            }
            Type::Record(fields) => {
                let (depth, mut values) =
                    (self.meter.enter(depth)?, Vec::with_capacity(fields.len()));
                for field in fields {
                    let value = self.meter.take(FIELD_BYTES + field.name.len());
                    let value = value.and_then(|()| self.value(field.id, depth));
                    values.push((
                        field.name.clone(),
                        value.map_err(|codec_error| codec_error.in_field(&field.name))?,
                    ));
                }
                Object::from_iter(values).into()
            }
            Type::Array(id) => {
                let (depth, mut items) = (self.meter.enter(depth)?, Vec::new());
                while let count @ 1.. = self.block(ITEM_BYTES)? {
                    for _ in 0..count {
                        items.push(
                            self.value(*id, depth)
                                .map_err(|codec_error| codec_error.in_item(items.len()))?,
                        );
                    }
                }
                items.into()
            }
            Type::Map(id) => {
                let (depth, mut entries) = (self.meter.enter(depth)?, Object::default());
                while let count @ 1.. = self.block(FIELD_BYTES)? {
                    for _ in 0..count {
                        let key = self.text()?;
                        let value = self
                            .value(*id, depth)
                            .map_err(|codec_error| codec_error.in_field(&key))?;
                        entries.insert(key, value);
                    }
                }
                entries.into()
            }
        })
    }

    fn scalar(&mut self, scalar: Scalar, stored: Stored) -> CodecResult<Json> {
        let raw = match stored {
            Stored::Bool => match self.input.array()? {
                [flag @ (0 | 1)] => Raw::Bool(flag == 1),
                _ => return Err(CodecError::new("is a boolean that is neither 0 nor 1")),
            },
            Stored::Int => {
                let int = i32::try_from(self.input.zigzag()?);
                Raw::Int(int.map_err(|_| CodecError::new("is an int of more than 32 bits"))?.into())
            }
            Stored::Long => Raw::Int(self.input.zigzag()?),
            Stored::Float => Raw::Float(f32::from_le_bytes(self.input.array()?)),
            Stored::Double => Raw::Double(f64::from_le_bytes(self.input.array()?)),
            Stored::Bytes => Raw::Bytes(self.bytes()?.into()),
            Stored::Fixed(length) => Raw::Bytes(self.input.take(length)?.into()),
        };
        self.meter.take_text(scalar.to_json(raw)?)
    }

    /// Reads the number of items in the next block. An item can take zero bytes of input, so only
    /// the memory limit bounds this number.
    fn block(&mut self, item_bytes: usize) -> CodecResult<usize> {
        let count = self.input.zigzag()?;
        if count < 0 {
            self.input.size()?;
        }
        let count = usize::try_from(count.unsigned_abs()).unwrap_or(usize::MAX);
        self.meter.take(count.saturating_mul(item_bytes)).map(|()| count)
    }

    fn bytes(&mut self) -> CodecResult<&'a [u8]> {
        self.input.size().and_then(|length| self.input.take(length))
    }

    fn text(&mut self) -> CodecResult<Text> {
        let bytes = self.bytes()?;
        self.meter.take(bytes.len())?;
        Text::try_from(self.body.slice_ref(bytes)).map_err(|_| not_utf8())
    }
}
