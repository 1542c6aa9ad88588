//! The parser of checkpoints, for `tests/properties`.

use crate::checkpoint::format::{Stored, state};

/// Checks that a decoded entry is encoded under the same key, and decodes to the same value again.
/// Returns whether the entry could be decoded.
pub fn entry(key: &[u8], value: &[u8]) -> bool {
    let again = if state::is_state(key) {
        let Ok(state::Key { split, owner, cell }) = state::decode_key(key) else { return false };
        let Ok((own_key, slot)) = state::decode_value(key, cell, value) else { return false };
        let again = state::encode(&split, &owner, &own_key, slot.borrowed());
        let read = state::decode_value(key, cell, again.value.as_deref().unwrap_or_default());
        assert_eq!(read.ok(), Some((own_key, slot)));
        again
    } else {
        let Ok(stored) = Stored::decode(key, value) else { return false };
        let again = stored.encode();
        let read = Stored::decode(key, again.value.as_deref().unwrap_or_default());
        assert_eq!(read.ok(), Some(stored));
        again
    };
    assert_eq!(again.key.escape_ascii().to_string(), key.escape_ascii().to_string());
    true
}
