//! Limits the memory and the nesting depth of one record.

use shardgate_api::json::Json;
use shardgate_api::work;

use crate::codec::error::{CodecError, CodecResult};

/// The same limits as those of [`Json`].
const MAX_DEPTH: usize = 128;
pub(crate) const MAX_BYTES: usize = 32 << 20;

/// The approximate memory of a list item, a field and a container, excluding their text.
pub(crate) const ITEM_BYTES: usize = size_of::<Json>();
pub(crate) const FIELD_BYTES: usize = ITEM_BYTES + 56;
const CONTAINER_BYTES: usize = 96;

/// Counts the memory of one record before that memory is allocated.
#[derive(Default)]
pub(crate) struct Meter {
    bytes: usize,
}

impl Meter {
    pub(crate) fn take(&mut self, bytes: usize) -> CodecResult {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES { Err(too_large()) } else { Ok(()) }
    }

    /// Counts the text of a scalar after it was built. That is safe, because the text is at most a
    /// few times as long as its input.
    pub(crate) fn take_text(&mut self, json: Json) -> CodecResult<Json> {
        let text = match &json {
            Json::Number(number) => number.as_written(),
            other => other.as_str(),
        };
        self.take(text.map_or(0, str::len)).map(|()| json)
    }

    /// Counts a container at nesting level `depth`, and returns the level of its contents.
    pub(crate) fn enter(&mut self, depth: usize) -> CodecResult<usize> {
        self.take(CONTAINER_BYTES).and_then(|()| deeper(depth))
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        work::spend_on_bytes(self.bytes.min(MAX_BYTES));
    }
}

pub(crate) fn too_large() -> CodecError {
    CodecError::limit(format!("makes the record take more than {}MiB of memory", MAX_BYTES >> 20))
}

pub(crate) fn deeper(depth: usize) -> CodecResult<usize> {
    if depth == MAX_DEPTH {
        return Err(CodecError::limit(format!("is nested more than {MAX_DEPTH} levels deep")));
    }
    Ok(depth + 1)
}
