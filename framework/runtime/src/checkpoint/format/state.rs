//! The entries that hold the transforms' state.
//!
//! Entries are stored under cell numbers, which are reused. Kafka keeps a deleted key for a day, so
//! with the transforms' own keys a restart would have to read a whole day of deleted keys.

use std::borrow::Cow;
use std::sync::Arc;

use base64_simd::STANDARD as BASE64;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use shardgate_api::{Clock, Entry, Result, SplitId, Timer};

use super::{VERSION_1, body, unreadable};

/// With these limits an entry fits a message of the checkpoint topic.
pub(crate) const MAX_KEY_BYTES: usize = 1 << 10;
pub(crate) const MAX_VALUE_BYTES: usize = 512 << 10;

/// Escapes can make text six times as long.
const MAX_TEXT_BYTES: usize = 64 << 10;

/// The number under which an entry is stored. Cells are reused, so the highest number is the most
/// entries that one transform ever had in one split.
pub(crate) type Cell = u32;

/// The value of one key of one transform.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Slot<V = Box<[u8]>> {
    pub value: V,
    pub timer: Option<Timer>,
    /// The source's clock when the value was written. When two parents merge, the later value wins.
    pub written: i64,
    /// The cell that stores it. [`crate::state::split_state::State::take_changes`] assigns a cell to a new
    /// entry.
    pub cell: Cell,
}

impl Slot {
    pub(crate) fn borrowed(&self) -> Slot<&[u8]> {
        Slot { value: &self.value, timer: self.timer, written: self.written, cell: self.cell }
    }
}

impl Slot<&[u8]> {
    pub(crate) fn to_owned(self) -> Slot {
        Slot { value: self.value.into(), timer: self.timer, written: self.written, cell: self.cell }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Body<'a> {
    #[serde(default)]
    version: u64,
    key: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timer: Option<StoredTimer>,
    written: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredTimer {
    Wall(i64),
    Source(i64),
}

#[derive(Clone)]
pub(crate) struct Key {
    pub split: SplitId,
    /// The transform's [`state_name`](crate::Step::state_name).
    pub owner: Arc<str>,
    pub cell: Cell,
}

/// Whether a key of the store is that of a state entry.
pub(crate) fn is_state(key: &[u8]) -> bool {
    key.starts_with(br#"["state","#)
}

pub(crate) fn encode_key(split: &SplitId, owner: &str, cell: Cell) -> Vec<u8> {
    serde_json::to_vec(&("state", &*split.stream, &*split.name, owner, cell))
        .expect("a list is JSON")
}

pub(crate) fn encode(split: &SplitId, owner: &str, key: &str, slot: Slot<&[u8]>) -> Entry {
    let Slot { value, timer, written, cell } = slot;
    let text = str::from_utf8(value).ok().filter(|text| text.len() <= MAX_TEXT_BYTES);
    let body = Body {
        version: VERSION_1,
        key: key.into(),
        text: text.map(Cow::from),
        base64: text.is_none().then(|| BASE64.encode_to_string(value)),
        timer: timer.map(|timer| match timer.clock {
            Clock::Source => StoredTimer::Source(timer.at),
            _ => StoredTimer::Wall(timer.at),
        }),
        written,
    };
    let body = serde_json::to_vec(&body).expect("all keys are strings");
    Entry::new(encode_key(split, owner, cell), Some(body))
}

pub(crate) fn decode_key(bytes: &[u8]) -> Result<Key> {
    let (_, stream, name, owner, cell): (IgnoredAny, Cow<str>, Cow<str>, Arc<str>, Cell) =
        serde_json::from_slice(bytes).map_err(|error| unreadable(bytes, error))?;
    let split = SplitId::new(stream, name);
    // The store would treat another spelling as another key, which no deletion would reach.
    if encode_key(&split, &owner, cell) != bytes {
        return Err(unreadable(bytes, "the key is not a JSON array without spaces"));
    }
    Ok(Key { split, owner, cell })
}

/// Decodes keys in log order. Neighbouring keys mostly differ only in their cell, and then only the
/// cell is parsed.
#[derive(Default)]
pub(crate) struct KeyDecoder {
    /// The last key that was parsed, and its bytes in front of the cell.
    last: Option<(Key, Vec<u8>)>,
}

impl KeyDecoder {
    pub(crate) fn decode(&mut self, bytes: &[u8]) -> Result<Key> {
        if let Some((last, prefix)) = &self.last
            && let Some(digits @ [b'1'..=b'9', ..]) =
                bytes.strip_prefix(&prefix[..]).and_then(|rest| rest.strip_suffix(b"]"))
            && let Some(cell) = str::from_utf8(digits).ok().and_then(|text| text.parse().ok())
        {
            return Ok(Key { cell, ..last.clone() });
        }
        let key = decode_key(bytes)?;
        let prefix_length =
            bytes.iter().rposition(|byte| *byte == b',').map_or(0, |comma| comma + 1);
        self.last = Some((key.clone(), bytes[..prefix_length].to_vec()));
        Ok(key)
    }
}

/// Returns the transform's key too.
pub(crate) fn decode_value(key: &[u8], cell: Cell, value: &[u8]) -> Result<(Arc<str>, Slot)> {
    // If the quick parse fails, the slow one reports a wrong version before any other error.
    let quick = serde_json::from_slice::<Body>(value).ok().filter(|body| body.version == VERSION_1);
    let Body { key: own_key, text, base64, timer, written, .. } =
        quick.map_or_else(|| body(value), Ok).map_err(|reason| unreadable(key, reason))?;
    if own_key.len() > MAX_KEY_BYTES {
        return Err(unreadable(key, "its `key` is longer than 1KiB"));
    }
    let value = match (text, base64) {
        (Some(text), None) => text.into_owned().into_bytes(),
        (None, Some(text)) => {
            BASE64.decode_to_vec(text).map_err(|_| unreadable(key, "bad base64"))?
        }
        _ => return Err(unreadable(key, "it needs either `text` or `base64`")),
    };
    let timer = timer.map(|timer| match timer {
        StoredTimer::Wall(at) => Timer::new(Clock::Wall, at),
        StoredTimer::Source(at) => Timer::new(Clock::Source, at),
    });
    Ok((own_key.into(), Slot { value: value.into(), timer, written, cell }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let fixture = include_str!("../../../fixtures/state-1.tsv");
        for (key, value) in fixture.lines().map(|line| line.split_once('\t').unwrap()) {
            let (key, value) = (key.as_bytes(), value.as_bytes());
            let Key { split, owner, cell } = decode_key(key).unwrap();
            let (own_key, slot) = decode_value(key, cell, value).unwrap();
            let entry = encode(&split, &owner, &own_key, slot.borrowed());
            assert!(is_state(key));
            assert_eq!(entry, Entry::new(key.to_vec(), Some(value.to_vec())));
        }
    }

    #[test]
    fn a_key_like_the_one_before_is_decoded_as_strictly_as_any() {
        let mut keys = KeyDecoder::default();
        let mut cell = |cell: &str| {
            let key = format!(r#"["state","s","a","t",{cell}]"#);
            keys.decode(key.as_bytes()).ok().map(|key| key.cell)
        };
        let cells =
            ["5", "70", "0", "07", "+7", "7 ", "1,2", "99999999999999999999"].map(&mut cell);
        assert_eq!(cells, [Some(5), Some(70), Some(0), None, None, None, None, None]);
    }

    #[test]
    fn the_largest_entry_fits_a_message() {
        for length in [MAX_TEXT_BYTES, MAX_VALUE_BYTES] {
            let slot: Slot =
                Slot { value: vec![0; length].into(), timer: None, written: 0, cell: 0 };
            let key = "\0".repeat(MAX_KEY_BYTES);
            let entry = encode(&SplitId::new("s", "a"), "t", &key, slot.borrowed());
            assert!(entry.key.len() + entry.value.unwrap().len() < 900_000);
        }
    }

    #[test]
    fn damaged_and_newer_values_are_refused_with_the_reason() {
        for (value, reason) in [
            (r#"{"version":2,"text":"","written":0}"#, "format version 2"),
            (r#"{"text":"","written":0}"#, "no format version"),
            (r#"{"version":1,"key":"","written":0}"#, "either `text` or `base64`"),
            (r#"{"version":1,"key":"","base64":"!","written":0}"#, "bad base64"),
        ] {
            let error = decode_value(b"key", 0, value.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
