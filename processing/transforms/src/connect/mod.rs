//! Kafka Connect's transforms and predicates. As in Connect, each keeps a record's schema right.
//!
//! `tests/e2e/connect` compares them with the real classes. `replace_null_with_default` is accepted
//! wherever Connect accepts it. It has no effect: a null stays null.

mod cast;
mod date_format;
mod fields;
mod headers;
mod iso_time;
mod predicates;
mod regex;
mod routers;
mod structure;
mod timestamps;

use shardgate_api::Registry;
use shardgate_api::config::ConfigError;

pub(crate) fn register(registry: Registry) -> Registry {
    registry
        .transform::<cast::CastConfig>()
        .transform::<fields::InsertField>()
        .transform::<fields::MaskField>()
        .transform::<fields::ReplaceFieldConfig>()
        .transform::<headers::DropHeaders>()
        .transform::<headers::HeaderFrom>()
        .transform::<headers::InsertHeader>()
        .transform::<routers::Filter>()
        .transform::<routers::RegexRouterConfig>()
        .transform::<routers::TimestampRouterConfig>()
        .transform::<structure::ExtractFieldConfig>()
        .transform::<structure::Flatten>()
        .transform::<structure::HoistField>()
        .transform::<structure::ValueToKey>()
        .transform::<timestamps::TimestampConverterConfig>()
        .predicate::<predicates::HasHeaderKey>()
        .predicate::<predicates::RecordIsTombstone>()
        .predicate::<predicates::TopicNameMatchesConfig>()
}

fn require_items(key: &str, list: &[String]) -> Result<(), ConfigError> {
    if list.is_empty() {
        Err(ConfigError::new("needs at least one item").under(key))
    } else {
        Ok(())
    }
}
