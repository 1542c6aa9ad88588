//! The `cloudwatch_logs` transform, which emits a record for each log event from a subscription
//! filter.

use std::sync::{Arc, LazyLock};

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError};
use shardgate_api::json::{Json, Object};
use shardgate_api::schema::{Schema, TimeKind, Type};
use shardgate_api::{Context, Error, Payload, Result, Scope, Transform, TransformConfig, Verdict};

use super::decompress::{Format, check_max_size};
use crate::parts::{Record, header, sibling};

/// Unpacks what a CloudWatch Logs subscription puts into a stream. Control messages are dropped.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CloudWatchLogs {
    /// The value of each output record. Default: `event`.
    #[serde(default)]
    value: Value,
    /// A value that decompresses to more than this is rejected. Default: 16MiB.
    max_size: Option<ByteSize>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Value {
    /// The event as JSON, with its account, group and stream.
    #[default]
    Event,
    /// The message as it was logged.
    Message,
}

/// The fields that all events of a record have in common, each with its header name.
const COMMON_FIELDS: [(&str, &str); 3] = [
    ("owner", "cloudwatch.owner"),
    ("logGroup", "cloudwatch.log_group"),
    ("logStream", "cloudwatch.log_stream"),
];

static EVENT: LazyLock<Schema> = LazyLock::new(|| {
    let names = ["owner", "logGroup", "logStream", "id", "timestamp", "message"];
    let kind = |name| if name == "timestamp" { TimeKind::Timestamp.into() } else { Type::String };
    Schema::of_fields(names.map(|name| (name, Schema::new(kind(name)))))
});

impl TransformConfig for CloudWatchLogs {
    const TYPE: &'static str = "cloudwatch_logs";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        check_max_size(self.max_size).map(|()| self)
    }
}

fn lacks(what: &str) -> Error {
    Error::reject(format!("this is not from a CloudWatch Logs subscription: it lacks {what}"))
}

impl Transform for CloudWatchLogs {
    fn apply(&self, record: &mut Record, scope: &mut dyn Scope) -> Result<Verdict> {
        let mut value = record.value.take().ok_or_else(|| lacks("a value"))?;
        if let Some((bytes, format)) = value.as_bytes().and_then(|b| Some((b, Format::of(b)?))) {
            value = format.decompress(bytes, self.max_size)?.into();
        }
        let delivery = value.json()?;
        match delivery.get("messageType").and_then(Json::as_str) {
            Some("DATA_MESSAGE") => {}
            Some("CONTROL_MESSAGE") => return Ok(Verdict::Drop),
            _ => return Err(lacks("a known `messageType`")),
        }
        let mut shared = Object::default();
        for (field, name) in COMMON_FIELDS {
            let text = delivery.get(field).filter(|text| text.as_str().is_some());
            let text = text.ok_or_else(|| lacks(&format!("`{field}`")))?;
            record.headers.push(header(&Arc::from(name), text)?);
            shared.insert(field, text.clone());
        }
        let Some(Json::Array(events)) = delivery.get("logEvents") else {
            return Err(lacks("`logEvents`"));
        };

        for event in events.iter() {
            let (Json::Object(fields), Some(Json::String(message)), Some(Json::Number(time))) =
                (event, event.get("message"), event.get("timestamp"))
            else {
                return Err(lacks("the `message` or `timestamp` of an event"));
            };
            let value = match self.value {
                Value::Message => message.as_bytes().clone().into(),
                Value::Event => {
                    let all = shared.iter().chain(fields.iter());
                    let all = all.map(|(name, value)| (name.clone(), value.clone())).collect();
                    Payload::from(Json::Object(all)).with_schema(Some(EVENT.clone()))
                }
            };
            let mut event = sibling(record, Some(value));
            event.timestamp = time.as_i64().or(record.timestamp);
            scope.emit(event)?;
        }
        Ok(Verdict::Drop)
    }
}
