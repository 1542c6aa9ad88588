//! The `debezium` transform, which turns Debezium's change events into rows and tombstones.

mod geometry;
mod logical;
mod metadata;
mod placeholder;
mod times;

use std::sync::Once;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Object};
use shardgate_api::schema::{Schema, Type};
use shardgate_api::{
    Annotations, Context, Error, Header, Payload, Record, Result, Scope, Transform,
    TransformConfig, Verdict,
};
use tracing::warn;

use self::logical::LogicalTypes;
use self::metadata::Metadata;
use self::placeholder::Placeholder;
use crate::codec::connect_json::Envelope;
use crate::schema::Part;

/// Unwraps Debezium's change events, and converts its logical types. A deletion becomes a tombstone.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct DebeziumConfig {
    /// What becomes of a delete event, and of the tombstone that follows it. Default: `tombstone`.
    #[serde(default)]
    delete_tombstone_handling_mode: Deletes,
    /// What becomes of a truncate event. Default: `keep` if deletions become tombstones, else `drop`.
    truncates: Option<Truncates>,
    /// The connector's `unavailable.value.placeholder`. Default: `__debezium_unavailable_value`.
    unavailable_value_placeholder: Option<String>,
    /// Fields of the event to add to the row, such as `op`, `table` or `source.ts_ms:changed_at`.
    #[serde(default)]
    add_fields: Vec<String>,
    /// The prefix of the added fields' names. Default: `__`.
    add_fields_prefix: Option<String>,
    /// Fields of the event to add as headers.
    #[serde(default)]
    add_headers: Vec<String>,
    /// The prefix of the added headers' names. Default: `__`.
    add_headers_prefix: Option<String>,
    /// A field of the row whose value becomes the record's topic.
    route_by_field: Option<String>,
    /// Whether the event's `source.table` becomes the record's topic. The tombstone after a delete event names no table, so it is dropped.
    #[serde(default)]
    route_by_table: bool,
    /// Debezium 2's key, which replaces `delete_tombstone_handling_mode` together with `drop_tombstones`.
    delete_handling_mode: Option<OldDeletes>,
    /// Debezium 2's key for dropping the tombstone that follows a delete event.
    drop_tombstones: Option<bool>,
    /// Accepted for compatibility with Debezium. A null always stays null, so it must be `false`.
    #[serde(default)]
    replace_null_with_default: bool,
}

/// The `debezium` transform, under the name of Debezium's own.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub(crate) struct ExtractNewRecordState(DebeziumConfig);

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Deletes {
    /// The event becomes a tombstone, and the tombstone stays.
    #[default]
    Tombstone,
    /// The event becomes a tombstone, and the tombstone is dropped.
    DeleteToTombstone,
    /// Both are dropped.
    Drop,
    /// The event becomes the old row with `"__deleted": "true"`, and the tombstone is dropped.
    Rewrite,
    /// The same, but the tombstone stays.
    RewriteWithTombstone,
}

/// What becomes of a delete event.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OldDeletes {
    /// It becomes a tombstone.
    None,
    /// It is dropped.
    Drop,
    /// It becomes the old row with `"__deleted": "true"`.
    Rewrite,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Truncates {
    /// It becomes a record without a key and a value, which makes the `postgres` sink empty the table.
    Keep,
    /// It is dropped.
    Drop,
}

impl TransformConfig for ExtractNewRecordState {
    const TYPE: &'static str = "extract_new_record_state";

    fn build(self, context: &Context) -> Result<impl Transform, ConfigError> {
        self.0.build(context)
    }
}

impl TransformConfig for DebeziumConfig {
    const TYPE: &'static str = "debezium";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        if self.replace_null_with_default {
            return Err(ConfigError::new(
                "a null stays null; set this to `false`, or fill in a default with `jq`",
            )
            .under("replace_null_with_default"));
        }
        let (deletes, drops_tombstones) = match (
            self.delete_handling_mode,
            self.drop_tombstones,
            self.delete_tombstone_handling_mode,
        ) {
            (None, None, Deletes::Tombstone) => (OldDeletes::None, false),
            (None, None, Deletes::DeleteToTombstone) => (OldDeletes::None, true),
            (None, None, Deletes::Drop) => (OldDeletes::Drop, true),
            (None, None, Deletes::Rewrite) => (OldDeletes::Rewrite, true),
            (None, None, Deletes::RewriteWithTombstone) => (OldDeletes::Rewrite, false),
            (deletes, drops, Deletes::Tombstone) => {
                (deletes.unwrap_or(OldDeletes::Drop), drops.unwrap_or(true))
            }
            _ => {
                let error = ConfigError::new(
                    "replaces `delete_handling_mode` and `drop_tombstones`; remove those",
                );
                return Err(error.under("delete_tombstone_handling_mode"));
            }
        };
        let route_by_field = self.route_by_field.filter(|field| !field.is_empty());
        if self.route_by_table && route_by_field.is_some() {
            return Err(ConfigError::new("does not go with `route_by_field`; remove one")
                .under("route_by_table"));
        }
        let drops_tombstones = drops_tombstones || self.route_by_table;
        let deletes_rows = deletes == OldDeletes::None || !drops_tombstones;
        let placeholder = Placeholder::new(self.unavailable_value_placeholder.as_deref());
        Ok(Debezium {
            deletes,
            drops_tombstones,
            keeps_truncates: self.truncates.map_or(deletes_rows, |given| given == Truncates::Keep),
            placeholder: placeholder
                .map_err(|error| error.under("unavailable_value_placeholder"))?,
            fields: Metadata::list(&self.add_fields, self.add_fields_prefix.as_deref()),
            headers: Metadata::list(&self.add_headers, self.add_headers_prefix.as_deref()),
            route_by_field,
            route_by_table: self.route_by_table,
            schemaless_warning: Once::new(),
            envelope: Envelope::default(),
            types: LogicalTypes::default(),
        })
    }
}

struct Debezium {
    deletes: OldDeletes,
    drops_tombstones: bool,
    keeps_truncates: bool,
    placeholder: Placeholder,
    fields: Vec<Metadata>,
    headers: Vec<Metadata>,
    route_by_field: Option<String>,
    route_by_table: bool,
    schemaless_warning: Once,
    envelope: Envelope,
    types: LogicalTypes,
}

/// A JSON value with its types.
type Typed = (Json, Schema);

impl Debezium {
    /// Returns the JSON and the schema of a key or value, from within JsonConverter's envelope if it has one.
    fn unwrap(&self, payload: &mut Payload, part: Part) -> Result<Typed> {
        let declared = payload.schema().cloned();
        let json = payload.json().map_err(|error| {
            error.context(format_args!(
                "the {part} is not JSON. For Avro, add a `decode` of the {part} first"
            ))
        })?;
        let opened = if declared.is_some() { Ok(None) } else { self.envelope.open(json) };
        let opened = opened.map_err(|error| {
            Error::reject(format!("the {part} does not fit its schema: {error}"))
        })?;
        let (json, schema) = match opened {
            Some(mut opened) => (opened.json()?.clone(), opened.schema().cloned()),
            None => (json.clone(), declared),
        };
        Ok((json, schema.unwrap_or_else(|| Schema::unknown().clone())))
    }

    fn convert_key(&self, record: &mut Record<Payload>) -> Result<()> {
        let Some(key) = &mut record.key else { return Ok(()) };
        // Any other text is a key that a transform has extracted. A leading 0 or 3 is a registry's frame.
        if key.schema().is_none() && !matches!(key.bytes()?.first(), Some(b'{' | 0 | 3)) {
            return Ok(());
        }
        if key.schema().is_some_and(|schema| *schema.kind() == Type::String) {
            return Ok(());
        }
        let (json, schema) = self.unwrap(key, Part::Key)?;
        record.key = match self.types.convert(&json, &schema)? {
            (Json::Null, _) => None,
            (Json::String(text), schema) => {
                Some(Payload::from(text.into_bytes()).with_schema(Some(schema)))
            }
            (json, schema) => Some(Payload::from(json).with_schema(Some(schema))),
        };
        Ok(())
    }

    /// Converts a row, and marks its placeholders. They are marked first, because they are no valid values.
    fn row(&self, json: &Json, schema: &Schema) -> Result<(Object, Schema)> {
        let Json::Object(row) = json else {
            return Err(Error::reject(format!(
                "the changed row is {}, and must be an object",
                json.kind()
            )));
        };
        match self.types.convert(json, &self.placeholder.mark(row, schema))? {
            (Json::Object(row), schema) => Ok((row, schema.required(true))),
            _ => Err(Error::reject("the changed row has a logical type")),
        }
    }

    fn apply_event(
        &self,
        record: &mut Record<Payload>,
        operation: &str,
        event: &Typed,
    ) -> Result<Verdict> {
        let part = |name| {
            (
                event.0.get(name).unwrap_or(&Json::Null),
                event.1.field(name).unwrap_or(Schema::unknown()),
            )
        };
        if self.route_by_table && operation != "m" {
            let table = part("source").0.get("table").and_then(Json::as_str);
            record.topic =
                Some(table.ok_or_else(|| Error::reject("the event has no `source.table`"))?.into());
        }
        let (json, schema) = match (operation, self.deletes) {
            ("c" | "r" | "u", _) => part("after"),
            ("d", OldDeletes::None | OldDeletes::Rewrite) => part("before"),
            ("t", _) if self.keeps_truncates => {
                (record.key, record.value, record.annotations) =
                    (None, None, Annotations::truncate());
                return Ok(Verdict::Keep);
            }
            // `m` is a message in the database's log, which changes no row.
            ("d" | "t" | "m", _) => return Ok(Verdict::Drop),
            _ => return Err(Error::reject("the event's `op` is none of c, r, u, d, t and m")),
        };
        for added in &self.headers {
            let value = match added.find(event).0 {
                Json::Null => None,
                Json::String(text) => Some(text.into_bytes()),
                other => Some(other.to_bytes()?),
            };
            record.headers.push(Header::new(added.name.as_str().into(), value));
        }
        if let Some(field) = &self.route_by_field {
            let topic = json.get(field).filter(|topic| **topic != Json::Null);
            let topic =
                topic.ok_or_else(|| Error::reject("the row has no value for `route_by_field`"))?;
            record.topic =
                Some(topic.as_str().map_or_else(|| topic.to_string().into(), Into::into));
        }
        if operation == "d" && self.deletes == OldDeletes::None {
            record.value = None;
            return Ok(Verdict::Keep);
        }
        let (mut row, mut schema) = self.row(json, schema)?;
        if *event.1.kind() == Type::Unknown {
            self.schemaless_warning.call_once(|| warn!(
                "Debezium's events have no schemas, so its default encodings of decimals and times cannot be read. \
                 Enable schemas, or set `decimal.handling.mode=string` and `time.precision.mode=isostring`"
            ));
            schema = mark_json_texts(&row, &schema);
        }
        let deleted = (self.deletes == OldDeletes::Rewrite).then(|| {
            ("__deleted", ((operation == "d").to_string().into(), Schema::new(Type::String)))
        });
        let added = self.fields.iter().map(|added| (added.name.as_str(), added.find(event)));
        for (name, (value, field)) in added.chain(deleted) {
            row.insert(name, value);
            schema = schema.with_field(name, field);
        }
        record.value = Some(Payload::from(Json::from(row)).with_schema(Some(schema)));
        Ok(Verdict::Keep)
    }
}

/// Debezium sends a JSON column as text. Without a schema, any string of `row` may be one.
fn mark_json_texts(row: &Object, schema: &Schema) -> Schema {
    let fields = row.iter().map(|(name, value)| {
        let field = schema.field(name).unwrap_or(Schema::unknown());
        let is_text = value.as_str().is_some() && !field.is_unchanged();
        (&**name, if is_text { Schema::possible_json_text() } else { field }.clone())
    });
    schema.with_kind(Type::Struct(fields.collect()))
}

impl Transform for Debezium {
    fn apply(&self, record: &mut Record<Payload>, _: &mut dyn Scope) -> Result<Verdict> {
        self.convert_key(record)?;
        // Kinesis has no null values, so Debezium Server writes a tombstone as an empty one.
        let value = record
            .value
            .as_mut()
            .filter(|value| value.as_bytes().is_none_or(|bytes| !bytes.is_empty()));
        let event = match value.map(|value| self.unwrap(value, Part::Value)).transpose()? {
            Some(event) if event.0 != Json::Null => event,
            _ => {
                record.value = None;
                return Ok(if self.drops_tombstones { Verdict::Drop } else { Verdict::Keep });
            }
        };
        match (event.0.get("op").and_then(Json::as_str), event.0.get("source")) {
            (Some(operation), Some(Json::Object(_))) => self.apply_event(record, operation, &event),
            _ if self.route_by_table => {
                Err(Error::reject("the value is no change event, which `route_by_table` needs"))
            }
            // The connector may have unwrapped the event already.
            _ => {
                let (row, schema) = self.row(&event.0, &event.1)?;
                record.value = Some(Payload::from(Json::from(row)).with_schema(Some(schema)));
                Ok(Verdict::Keep)
            }
        }
    }
}
