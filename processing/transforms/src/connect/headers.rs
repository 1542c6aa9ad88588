//! The `insert_header`, `drop_headers` and `header_from` transforms.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::Json;
use shardgate_api::{Context, Header, Result, Scope, Transform, TransformConfig, Verdict};

use super::require_items;
use crate::parts::{Part, Record, header};

/// Adds a header with fixed text.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InsertHeader {
    /// The header's name.
    header: Arc<str>,
    /// The header's value.
    value_literal: String,
}

impl TransformConfig for InsertHeader {
    const TYPE: &'static str = "insert_header";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

impl Transform for InsertHeader {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        record
            .headers
            .push(Header::new(Arc::clone(&self.header), Some(self.value_literal.clone().into())));
        Ok(Verdict::Keep)
    }
}

/// Removes headers.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DropHeaders {
    /// The names of the headers to remove.
    headers: Vec<String>,
}

impl TransformConfig for DropHeaders {
    const TYPE: &'static str = "drop_headers";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        require_items("headers", &self.headers).map(|()| self)
    }
}

impl Transform for DropHeaders {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        record.headers.retain(|header| !self.headers.iter().any(|name| **name == *header.name));
        Ok(Verdict::Keep)
    }
}

/// Copies or moves fields into headers.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct HeaderFrom {
    /// The fields to copy or move.
    fields: Vec<String>,
    /// The header name for each field, in the same order.
    headers: Vec<String>,
    /// Whether the fields are copied or moved.
    operation: Operation,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// Accepted for compatibility with Kafka Connect. It has no effect.
    #[serde(rename = "replace_null_with_default")]
    _defaults: Option<bool>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Copy,
    Move,
}

impl TransformConfig for HeaderFrom {
    const TYPE: &'static str = "header_from";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        if self.fields.len() != self.headers.len() {
            return Err(ConfigError::new("needs as many items as `fields` has").under("headers"));
        }
        require_items("fields", &self.fields).map(|()| self)
    }
}

impl Transform for HeaderFrom {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let mut object = self.apply_to.required_object(record)?;
        for (field, name) in self.fields.iter().zip(&self.headers) {
            record
                .headers
                .push(header(&name.as_str().into(), object.get(field).unwrap_or(&Json::Null))?);
        }
        if self.operation == Operation::Move {
            self.fields.iter().for_each(|field| drop(object.remove(field)));
            self.apply_to.set(record, object.into());
        }
        Ok(Verdict::Keep)
    }
}
