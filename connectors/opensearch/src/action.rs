//! Converts a record to its lines in a `_bulk` request. No I/O.

use serde_json::json;
use shardgate_api::config::RecordTemplate;
use shardgate_api::json::Json;
use shardgate_api::{Bytes, Record, Timestamp};

const MAX_ID_BYTES: usize = 512;
const MAX_INDEX_BYTES: usize = 255;

pub(crate) struct Encoder {
    pub index: RecordTemplate,
    pub is_upsert: bool,
    pub deletes: bool,
    pub adds_timestamp: bool,
}

pub(crate) struct Action {
    pub command: String,
    /// `None` for a deletion.
    pub document: Option<Bytes>,
}

/// A leading `.` is for the server's own indexes, and `<` begins an expression.
pub(crate) fn is_index_name(name: &str) -> bool {
    name.len() <= MAX_INDEX_BYTES
        && name.starts_with(char::is_alphanumeric)
        && !name.contains(|each: char| {
            each.is_uppercase()
                || each.is_whitespace()
                || each.is_control()
                || "\\/*?\"<>|,#:".contains(each)
        })
}

impl Encoder {
    /// The error is the reason to reject the record.
    pub(crate) fn encode(&self, record: &Record) -> Result<Action, String> {
        let document = match &record.value {
            Some(value) => Some(self.document(value, record.timestamp)?),
            None if record.annotations.is_truncate() => {
                return Err("it truncates its table, and the sink empties no index".into());
            }
            None if self.deletes => None,
            None => {
                return Err(
                    "it is a tombstone, which only `mode: upsert` with `on_tombstone: delete` applies"
                        .into(),
                );
            }
        };
        let index = self.index_of(record)?;
        let identity = record.require_identity()?;
        let command = if self.is_upsert {
            let key = record.key.as_deref().and_then(|key| str::from_utf8(key).ok());
            let key = key.filter(|key| (1..=MAX_ID_BYTES).contains(&key.len()));
            let key = key.ok_or_else(|| {
                format!("`upsert` needs a key that is text of 1 to {MAX_ID_BYTES} bytes")
            })?;
            // The records of one replayed dead letter share a version.
            let target = json!({ "_index": index, "_id": key, "version": identity.version, "version_type": "external_gte" });
            json!({ if document.is_some() { "index" } else { "delete" }: target })
        } else {
            json!({ "create": { "_index": index, "_id": identity.id.to_string() } })
        };
        Ok(Action { command: command.to_string(), document })
    }

    /// The index and the id of the document that an upsert replaces.
    pub(crate) fn replaced_key(&self, record: &Record) -> Option<Vec<u8>> {
        let key = record.key.as_deref().filter(|_| self.is_upsert)?;
        Some([self.index_of(record).ok()?.as_bytes(), b"/", key].concat())
    }

    fn index_of(&self, record: &Record) -> Result<String, String> {
        match self.index.render(record, |text| Some(text.to_lowercase())) {
            Ok(index) if is_index_name(&index) => Ok(index),
            Ok(_) => Err("it has no index: its text makes no valid name".into()),
            Err(why) => Err(format!("it has no index: {why}")),
        }
    }

    fn document(&self, value: &Bytes, timestamp: Option<i64>) -> Result<Bytes, String> {
        let not_json =
            |cause| format!("its value is not JSON: {cause}. `decode` reads other formats");
        let line = shardgate_lines::json_line(value).map_err(not_json)?;
        if !line.trim_ascii_start().starts_with(b"{") {
            return Err("its value is not a JSON object".into());
        }
        if !self.adds_timestamp {
            return Ok(line);
        }
        match Json::parse(&line).map_err(|error| not_json(error.to_string()))? {
            Json::Object(mut fields) if fields.get("@timestamp").is_none() => {
                let time = timestamp.map_or(Ok(Timestamp::now()), Timestamp::from_millisecond);
                fields.insert(
                    "@timestamp",
                    format!("{:.3}", time.map_err(|_| "its timestamp is out of range")?),
                );
                Json::Object(fields).to_bytes().map_err(|error| error.to_string())
            }
            _ => Ok(line),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_s_text_stays_within_one_ordinary_index_and_one_id() {
        let index = RecordTemplate::new("{field:to}").unwrap();
        let encoder = Encoder { index, is_upsert: true, deletes: true, adds_timestamp: false };
        let encode = |name: &str| {
            let mut record =
                Record::new(Some("\"}}\n{".into()), Some(json!({ "to": name }).to_string().into()));
            record.identity = Some(Box::default());
            encoder.encode(&record).map(|action| action.command)
        };
        assert!(
            encode("Shop.A")
                .unwrap()
                .starts_with(r#"{"index":{"_index":"shop.a","_id":"\"}}\n{","#)
        );
        for name in [".security", "_all", "a,b", "a*", "<a-{now/d}>", "other:a", "a\nb", ""] {
            assert!(encode(name).is_err(), "{name}");
        }
    }
}
