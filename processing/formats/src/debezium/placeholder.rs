//! Recognises the placeholder that Debezium sends for a large value that an update has left alone.

use md5::{Digest, Md5};
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Object};
use shardgate_api::schema::{Schema, Type};

const DEFAULT: &str = "__debezium_unavailable_value";

/// The placeholder's form for each type of column.
pub(super) struct Placeholder(Vec<Json>);

impl Placeholder {
    pub(super) fn new(given: Option<&str>) -> Result<Self, ConfigError> {
        let given = given.unwrap_or(DEFAULT);
        let bytes = match given.strip_prefix("hex:") {
            Some(hex) => {
                let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
                hex.as_bytes().chunks(2).map(byte).collect::<Option<_>>().unwrap_or_default()
            }
            None => given.as_bytes().to_vec(),
        };
        if bytes.is_empty() {
            return Err(ConfigError::new("expected text, or `hex:` and hexadecimal digits"));
        }
        let text = String::from_utf8_lossy(&bytes);
        let base64 = Json::from(base64_simd::STANDARD.encode_to_string(&bytes));
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let uuid = uuid::Builder::from_md5_bytes(Md5::digest(&bytes).into()).into_uuid();
        let hstore = Json::from(Object::from_iter([((&*text).into(), (&*text).into())]));
        Ok(Self(vec![
            (&*text).into(),
            vec![Json::from(&*text)].into(),
            base64.clone(),
            vec![base64].into(),
            hex.into(),
            bytes
                .iter()
                .map(|byte| i64::from(byte.cast_signed()).into())
                .collect::<Vec<_>>()
                .into(),
            vec![Json::from(uuid.to_string())].into(),
            hstore.to_string().into(),
            hstore,
        ]))
    }

    /// Returns `schema`, in which each field of `row` that holds the placeholder is marked as unchanged.
    pub(super) fn mark(&self, row: &Object, schema: &Schema) -> Schema {
        let is_placeholder = |value: &Json| self.0.contains(value);
        if !row.iter().any(|(_, value)| is_placeholder(value)) {
            return schema.clone();
        }
        let fields = row.iter().map(|(name, value)| {
            let field = schema.field(name).unwrap_or(Schema::unknown());
            (&**name, if is_placeholder(value) { field.unchanged() } else { field.clone() })
        });
        schema.with_kind(Type::Struct(fields.collect()))
    }
}
