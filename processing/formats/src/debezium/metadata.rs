//! The fields of an event that `add_fields` and `add_headers` name.

use shardgate_api::json::Json;
use shardgate_api::schema::Schema;

use super::Typed;

pub(super) struct Metadata {
    /// The name of the new field or header.
    pub name: String,
    /// The struct of the event that has the field, if the item names it.
    parent: Option<String>,
    field: String,
}

impl Metadata {
    /// Each item is `FIELD` or `STRUCT.FIELD`, and optionally `:NAME`.
    pub(super) fn list(items: &[String], prefix: Option<&str>) -> Vec<Self> {
        let parse = |item: &String| {
            let (path, name) = item.split_once(':').unwrap_or((item, item));
            let (parent, field) =
                path.split_once('.').map_or((None, path), |(parent, field)| (Some(parent), field));
            let name = format!("{}{}", prefix.unwrap_or("__"), name.replace('.', "_"));
            Self { name, parent: parent.map(Into::into), field: field.into() }
        };
        items.iter().map(parse).collect()
    }

    /// The field's value, or null.
    pub(super) fn find(&self, (event, schema): &Typed) -> Typed {
        let parent = match (self.parent.as_deref(), &*self.field) {
            (Some(parent), _) => Some(parent),
            (None, "op" | "ts_ms" | "ts_us" | "ts_ns") => None,
            (None, "id" | "total_order" | "data_collection_order") => Some("transaction"),
            (None, _) => Some("source"),
        };
        let path = || parent.into_iter().chain([&*self.field]);
        let value = path().try_fold(event, Json::get).cloned().unwrap_or_default();
        (value, path().try_fold(schema, Schema::field).unwrap_or(Schema::unknown()).required(false))
    }
}
