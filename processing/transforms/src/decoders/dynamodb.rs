//! The `dynamodb` transform, which converts a change event to plain JSON with the item's key as the
//! record's key.

use base64_simd::STANDARD as BASE64;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Number, Object};
use shardgate_api::schema::{Schema, TimeKind, TimeUnit, Type};
use shardgate_api::{Context, Error, Payload, Result, Scope, Transform, TransformConfig, Verdict};

use crate::parts::{Part, Record, header};

/// A timestamp of at least this value is in microseconds.
const FIRST_IN_MICROS: f64 = 1e14;

/// Reads the changes that DynamoDB puts into a Kinesis stream.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DynamoDb {
    /// The value of each output record. Default: `change`.
    #[serde(default)]
    value: Value,
    /// Turns each `REMOVE` event into a tombstone.
    #[serde(default)]
    tombstones: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Value {
    /// The event, with the item before and after the change.
    #[default]
    Change,
    /// The item after the change. For a removal, the item before the change.
    Item,
}

impl TransformConfig for DynamoDb {
    const TYPE: &'static str = "dynamodb";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

fn lacks(what: &str) -> Error {
    Error::reject(format!("this is not a DynamoDB change: it lacks {what}"))
}

impl Transform for DynamoDb {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let event = Json::from(Part::Value.required_object(record)?);
        let field = |name| event.get(name).cloned().unwrap_or_default();
        let change = event.get("dynamodb").ok_or_else(|| lacks("`dynamodb`"))?;
        // Only an event that was forwarded from DynamoDB Streams has its own sequence number.
        let route =
            if change.get("SequenceNumber").is_some() { Route::Streams } else { Route::Kinesis };
        let image = |name| change.get(name).map_or(Ok(Json::Null), |image| route.item(image));
        let is_removal = match field("eventName").as_str() {
            Some("INSERT" | "MODIFY") => false,
            Some("REMOVE") => true,
            _ => return Err(lacks("a known `eventName`")),
        };
        let keys = match image("Keys")? {
            Json::Object(keys) if !keys.is_empty() => sorted(&keys),
            _ => return Err(lacks("`Keys`")),
        };
        let time = change.get("ApproximateCreationDateTime").cloned().unwrap_or_default();
        let (time, micros) = (millis(&time), micros(&time));

        let value = match self.value {
            _ if is_removal && self.tombstones => Json::Null,
            Value::Item => match image(if is_removal { "OldImage" } else { "NewImage" })? {
                Json::Null if is_removal => keys.clone().into(),
                Json::Null => return Err(lacks("`NewImage`")),
                item => item,
            },
            Value::Change => {
                let fields = [
                    ("event", field("eventName")),
                    ("event_id", field("eventID")),
                    ("table", field("tableName")),
                    ("time", time.map_or(Json::Null, Json::from)),
                    ("keys", keys.clone().into()),
                    ("old", image("OldImage")?),
                    ("new", image("NewImage")?),
                    ("user_identity", field("userIdentity")),
                ];
                let fields =
                    fields.into_iter().chain(micros.map(|micros| ("time_micros", micros.into())));
                Json::Object(fields.map(|(name, value)| (name.into(), value)).collect())
            }
        };
        for (name, from) in [("dynamodb.event", "eventName"), ("dynamodb.table", "tableName")] {
            record.headers.push(header(&name.into(), &field(from))?);
        }
        record.timestamp = time.or(record.timestamp);
        let schema_of = |name| change.get(name).map_or(Schema::unknown().clone(), item_schema);
        let key_schema = schema_of("Keys");
        let schema = match self.value {
            Value::Item if !is_removal => schema_of("NewImage"),
            Value::Item if change.get("OldImage").is_some() => schema_of("OldImage"),
            Value::Item => key_schema.clone(),
            Value::Change => Schema::of_fields([
                ("event", Schema::new(Type::String)),
                ("event_id", Schema::new(Type::String)),
                ("table", Schema::new(Type::String)),
                ("time", Schema::new(TimeKind::Timestamp.into())),
                ("keys", key_schema.clone()),
                ("old", schema_of("OldImage")),
                ("new", schema_of("NewImage")),
                ("user_identity", Schema::new(Type::Variant)),
            ]),
        };
        let schema = match value.get("time_micros").filter(|_| matches!(self.value, Value::Change))
        {
            Some(_) => {
                schema.with_field("time_micros", Schema::new(Type::Timestamp(TimeUnit::Micros)))
            }
            None => schema,
        };
        record.key = Some(Payload::from(Json::from(keys)).with_schema(Some(key_schema)));
        Part::Value.set_typed(record, value, Some(schema));
        Ok(Verdict::Keep)
    }
}

/// The types of an item's attributes. They are sorted, so that items of one form share a schema.
fn item_schema(attributes: &Json) -> Schema {
    let Json::Object(attributes) = attributes else { return Schema::unknown().clone() };
    let field = |typed: &Json| {
        let Json::Object(typed) = typed else { return Type::Unknown };
        match typed.at(0).map(|(kind, _)| &**kind) {
            Some("S") => Type::String,
            Some("N") => Type::ANY_DECIMAL,
            Some("B") => Type::Bytes,
            Some("BOOL") => Type::Boolean,
            Some("SS") => Type::Array(Schema::new(Type::String)),
            Some("NS") => Type::Array(Schema::new(Type::ANY_DECIMAL)),
            Some("BS") => Type::Array(Schema::new(Type::Bytes)),
            Some("L" | "M") => Type::Variant,
            _ => Type::Unknown,
        }
    };
    Schema::of_fields(
        sorted(attributes).iter().map(|(name, typed)| (&**name, Schema::new(field(typed)))),
    )
}

/// Sorts the key's attributes. DynamoDB guarantees no order, and compaction needs the same key
/// bytes for every change of an item.
fn sorted(keys: &Object) -> Object {
    let mut fields: Vec<_> =
        keys.iter().map(|(name, value)| (name.clone(), value.clone())).collect();
    fields.sort_by(|a, b| a.0.cmp(&b.0));
    fields.into_iter().collect()
}

/// Converts an event's time to milliseconds. A table's setting selects milliseconds or
/// microseconds, and DynamoDB Streams uses seconds. The magnitude identifies the unit for any time
/// from 1973 to 5138.
fn millis(time: &Json) -> Option<i64> {
    let Json::Number(time) = time else { return None };
    let time = time.as_f64();
    let millis = if time < 1e11 {
        time * 1e3
    } else if time < FIRST_IN_MICROS {
        time
    } else {
        time / 1e3
    };
    Some(millis as i64)
}

fn micros(time: &Json) -> Option<i64> {
    let Json::Number(time) = time else { return None };
    time.as_i64().filter(|time| *time as f64 >= FIRST_IN_MICROS)
}

/// The service through which the change left DynamoDB.
#[derive(Clone, Copy)]
enum Route {
    /// Kinesis, where binary values are base64-encoded twice.
    Kinesis,
    Streams,
}

impl Route {
    fn item(self, attributes: &Json) -> Result<Json> {
        match attributes {
            Json::Null => Ok(Json::Null),
            Json::Object(attributes) => {
                let plain = attributes
                    .iter()
                    .map(|(name, value)| Ok((name.clone(), self.attribute(value)?)));
                plain.collect::<Result<Object>>().map(Json::from)
            }
            _ => Err(untyped()),
        }
    }

    fn attribute(self, typed: &Json) -> Result<Json> {
        let Json::Object(typed) = typed else { return Err(untyped()) };
        let (kind, value) = typed.at(0).filter(|_| typed.len() == 1).ok_or_else(untyped)?;
        let each = |items: &[Json], plain: &dyn Fn(&Json) -> Result<Json>| {
            items.iter().map(plain).collect::<Result<Vec<_>>>().map(Json::from)
        };
        match (&**kind, value) {
            ("S", Json::String(_)) | ("BOOL", Json::Bool(_)) | ("SS", Json::Array(_)) => {
                Ok(value.clone())
            }
            ("NULL", _) => Ok(Json::Null),
            ("N", _) => number(value),
            ("B", _) => self.binary(value),
            ("M", Json::Object(_)) => self.item(value),
            ("L", Json::Array(items)) => each(items, &|item| self.attribute(item)),
            ("NS", Json::Array(items)) => each(items, &number),
            ("BS", Json::Array(items)) => each(items, &|item| self.binary(item)),
            _ => Err(untyped()),
        }
    }

    /// Returns the value with a single layer of base64.
    fn binary(self, value: &Json) -> Result<Json> {
        let text = value.as_str().ok_or_else(untyped)?;
        if matches!(self, Self::Streams) {
            return Ok(value.clone());
        }
        let once = BASE64.decode_to_vec(text).ok().filter(|once| BASE64.check(once).is_ok());
        once.and_then(|once| String::from_utf8(once).ok()).map(Json::from).ok_or_else(|| {
            Error::reject(
                "a binary attribute is not in base64 twice, as DynamoDB writes it to Kinesis",
            )
        })
    }
}

fn number(text: &Json) -> Result<Json> {
    let number = text.as_str().and_then(Number::parse);
    number.map(Json::from).ok_or_else(|| Error::reject("an attribute of type `N` holds no number"))
}

fn untyped() -> Error {
    Error::reject(r#"an attribute is not in DynamoDB's form, such as {"S":"text"}"#)
}
