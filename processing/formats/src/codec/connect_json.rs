//! The codec for the envelope of Kafka Connect's JsonConverter, in which each record carries its
//! own schema.

use shardgate_api::json::{Json, Object, Text};
use shardgate_api::{Bytes, Payload};

use crate::codec::Codec;
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::Meter;
use crate::codec::scalar::time::Unit;
use crate::codec::scalar::{Raw, Scalar, decimal, is_past_floats};
use crate::codec::shape::Shape;

/// The approximate size of one type in an inferred schema.
const SCHEMA_BYTES: usize = 512;

pub(crate) struct Envelope;

impl Codec for Envelope {
    fn decode(&self, body: &Bytes) -> CodecResult<Payload> {
        let json = Json::parse(body)?;
        match (&json, json.get("schema"), json.get("payload")) {
            (Json::Object(fields), Some(schema), Some(payload)) if fields.len() == 2 => {
                plain(schema, payload, &mut Meter::default()).map(Payload::from)
            }
            _ => Err(CodecError::new("is not an object with only `schema` and `payload`")),
        }
    }

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> CodecResult {
        // Serialize first, because this rejects JSON that is nested too deeply to traverse.
        let payload = json.to_bytes()?;
        let mut guess = InferredType::Unknown;
        guess.widen(json, &mut Meter::default())?;
        let schema = Json::from(guess.schema()).to_bytes()?;
        out.extend([br#"{"schema":"#, &schema[..], br#","payload":"#, &payload, b"}"].concat());
        Ok(())
    }

    fn shape(&self) -> Result<Shape, String> {
        Ok(Shape::Json)
    }
}

/// Converts values of Connect's logical types to their JSON form.
fn plain(schema: &Json, value: &Json, meter: &mut Meter) -> CodecResult<Json> {
    let text = |key| schema.get(key).and_then(Json::as_str).unwrap_or_default();
    let part = |key| schema.get(key).unwrap_or(&Json::Null);
    let timed = |scalar: Scalar| scalar.to_json(scalar.to_raw(value)?);
    match (text("name").strip_prefix("org.apache.kafka.connect.data.").unwrap_or_default(), value) {
        ("Date", Json::Number(_)) => timed(Scalar::Date),
        ("Time", Json::Number(_)) => timed(Scalar::Time(Unit::Millis)),
        ("Timestamp", Json::Number(_)) => timed(Scalar::Timestamp(Unit::Millis)),
        ("Decimal", Json::String(_)) if text("type") == "bytes" => {
            let scale = part("parameters").get("scale").and_then(Json::as_str);
            let scale = scale.filter(|scale| scale.len() < 12).and_then(|scale| scale.parse().ok());
            match (Scalar::Bytes(None).to_raw(value)?, scale) {
                (Raw::Bytes(bytes), Some(scale)) => meter.take_text(decimal::show(&bytes, scale)?),
                _ => Err(CodecError::new("is a decimal without a scale")),
            }
        }
        (_, Json::Array(items)) => {
            let each = items.iter().enumerate().map(|(index, item)| {
                let item = match (text("type"), item) {
                    // Connect writes a map with non-string keys as a list of pairs.
                    ("map", Json::Array(pair)) if pair.len() == 2 => {
                        plain(part("keys"), &pair[0], meter).and_then(|key| {
                            Ok(vec![key, plain(part("values"), &pair[1], meter)?].into())
                        })
                    }
                    _ => plain(part("items"), item, meter),
                };
                item.map_err(|codec_error| codec_error.in_item(index))
            });
            each.collect::<CodecResult<Vec<_>>>().map(Json::from)
        }
        (_, Json::Object(fields)) => {
            let declared = if let Json::Array(all) = part("fields") { &all[..] } else { &[] };
            // Charge each object for the size of its schema. Otherwise a record with many objects
            // and a long list of fields could stall the task.
            let named = |each: &Json| match each.get("field") {
                Some(Json::String(name)) => Some((name.clone(), each.clone())),
                _ => None,
            };
            meter.take(
                declared.iter().map(|each| 1 + named(each).map_or(0, |(name, _)| name.len())).sum(),
            )?;
            let declared: Object = declared.iter().filter_map(named).collect();
            let each = fields.iter().map(|(name, value)| {
                let value = plain(declared.get(name).unwrap_or(part("values")), value, meter);
                Ok((name.clone(), value.map_err(|codec_error| codec_error.in_field(name))?))
            });
            each.collect::<CodecResult<Object>>().map(Json::from)
        }
        _ => Ok(value.clone()),
    }
}

/// The narrowest Connect type that covers all values seen at one position.
enum InferredType {
    Unknown,
    Named(&'static str),
    Array(Box<InferredType>),
    Struct(indexmap::IndexMap<Text, InferredType>),
}

impl InferredType {
    fn widen(&mut self, json: &Json, meter: &mut Meter) -> CodecResult {
        let own = match json {
            Json::Null => Self::Unknown,
            Json::Bool(_) => Self::Named("boolean"),
            Json::String(_) => Self::Named("string"),
            Json::Number(number) if number.as_i64().is_some() => Self::Named("int64"),
            Json::Number(number) if is_past_floats(number) => {
                return Err(CodecError::new("is a whole number of more than 64 bits"));
            }
            Json::Number(_) => Self::Named("double"),
            Json::Array(_) => Self::Array(Self::Unknown.into()),
            Json::Object(_) => Self::Struct(Default::default()),
        };
        if matches!(self, Self::Unknown) {
            meter.take(SCHEMA_BYTES)?;
        }
        match (&*self, &own) {
            (Self::Unknown, _) | (Self::Named("int64"), Self::Named("double")) => *self = own,
            (Self::Named(old), Self::Named(new))
                if old == new || (*old, *new) == ("double", "int64") => {}
            (_, Self::Unknown)
            | (Self::Array(_), Self::Array(_))
            | (Self::Struct(_), Self::Struct(_)) => {}
            _ => {
                return Err(CodecError::new(
                    "differs in type from an earlier item, and Connect has no unions",
                ));
            }
        }
        match (self, json) {
            (Self::Array(guess), Json::Array(items)) => {
                items.iter().enumerate().try_for_each(|(index, item)| {
                    guess.widen(item, meter).map_err(|codec_error| codec_error.in_item(index))
                })
            }
            (Self::Struct(guesses), Json::Object(fields)) => {
                fields.iter().try_for_each(|(name, value)| {
                    let guess = guesses.entry(name.clone()).or_insert(Self::Unknown);
                    guess.widen(value, meter).map_err(|codec_error| codec_error.in_field(name))
                })
            }
            _ => Ok(()),
        }
    }

    fn schema(&self) -> Object {
        let mut schema = Object::default();
        match self {
            Self::Unknown => schema.insert("type", "string"),
            Self::Named(name) => schema.insert("type", *name),
            Self::Array(items) => {
                schema.insert("type", "array");
                schema.insert("items", items.schema());
            }
            Self::Struct(fields) => {
                let field = |(name, guess): (&Text, &Self)| {
                    let mut field = guess.schema();
                    field.insert("field", name.clone());
                    Json::from(field)
                };
                schema.insert("type", "struct");
                schema.insert("fields", fields.iter().map(field).collect::<Vec<_>>());
            }
        }
        schema.insert("optional", true);
        schema
    }
}
