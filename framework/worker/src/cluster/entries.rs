//! Encodes the keys and values of the cluster's topics, in the same way as the checkpoint topic.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shardgate_kafka::{Cell, Contents};

const VERSION: u64 = 1;

pub(crate) fn key(parts: &[&str]) -> String {
    json!(parts).to_string()
}

pub(crate) fn encode(body: &impl Serialize) -> Option<Vec<u8>> {
    let mut value = json!({ "version": VERSION });
    if let (Some(all), Ok(Value::Object(fields))) =
        (value.as_object_mut(), serde_json::to_value(body))
    {
        all.extend(fields);
    }
    Some(value.to_string().into_bytes())
}

/// Returns `None` for a value that is damaged or has another version. Unknown fields are ignored,
/// so that workers of two releases can share a cluster.
pub(crate) fn decode<T: DeserializeOwned>(value: &[u8]) -> Option<T> {
    let value: Value = serde_json::from_slice(value).ok()?;
    (value["version"] == VERSION).then(|| serde_json::from_value(value).ok())?
}

/// The values of the keys that begin with `parts`.
pub(super) fn values_below<T: DeserializeOwned>(contents: &Contents, parts: &[&str]) -> Vec<T> {
    let prefix = format!("{},", key(parts).trim_end_matches(']'));
    let cells =
        contents.cells.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(&prefix));
    cells.filter_map(|(_, cell)| decode(&cell.value)).collect()
}

/// The cells whose key is `parts` plus exactly one more part, each with that last part.
pub(super) fn below<'a>(
    contents: &'a Contents,
    parts: &[&str],
) -> impl Iterator<Item = (String, &'a Cell)> + use<'a> {
    let prefix = format!("{},", key(parts).trim_end_matches(']'));
    let cells = contents.cells.range(prefix.clone()..);
    let rests = cells.map_while(move |(key, cell)| Some((key.strip_prefix(&prefix)?, cell)));
    rests.filter_map(|(rest, cell)| {
        Some((serde_json::from_str(rest.strip_suffix(']')?).ok()?, cell))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::catalog::{Definition, Desired, Logger};
    use crate::cluster::status_store::{FileInventory, Heartbeat, Report};

    fn again<T: Serialize + DeserializeOwned>(value: &str) -> Option<Vec<u8>> {
        encode(&decode::<T>(value.as_bytes())?)
    }

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let fixture = include_str!("../../fixtures/cluster-1.tsv");
        for (key, value) in fixture.lines().map(|line| line.split_once('\t').unwrap()) {
            let written = match key.split('"').nth(1).unwrap() {
                "definition" => again::<Definition>(value),
                "state" => again::<Desired>(value),
                "logger" => again::<Logger>(value),
                "worker" => again::<Heartbeat>(value),
                "files" => again::<FileInventory>(value),
                "run" | "epochs" => again::<crate::history::Run>(value),
                "report" => again::<Report>(value),
                _ => encode(&()),
            };
            assert_eq!(written.as_deref(), Some(value.as_bytes()), "{key}");
        }
    }
}
