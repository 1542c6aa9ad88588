//! Buffers that the records of one bundle share, so that a record needs no allocations of its own.

use bytes::BytesMut;
use shardgate_api::{Bytes, Payload, Result};

const MAX_BUFFER_BYTES: usize = 64 << 10;

/// A larger part gets an allocation of its own, so that little of a buffer stays unused.
const MAX_PART_BYTES: usize = MAX_BUFFER_BYTES / 16;

#[derive(Default)]
pub(crate) struct Arena {
    buffer: BytesMut,
    /// The size of all buffers so far.
    allocated: usize,
    /// Reused for writing JSON.
    scratch: Vec<u8>,
}

impl Arena {
    pub(crate) fn copy(&mut self, part: &[u8]) -> Bytes {
        if part.len() > MAX_PART_BYTES {
            return Bytes::copy_from_slice(part);
        }
        if self.buffer.capacity() < part.len() {
            // Buffers grow with the bundle, so a small bundle wastes little.
            let size = (self.allocated / 4).clamp(part.len(), MAX_BUFFER_BYTES);
            self.buffer = BytesMut::with_capacity(size);
            self.allocated += size;
        }
        self.buffer.extend_from_slice(part);
        self.buffer.split().freeze()
    }

    pub(crate) fn copy_payload(&mut self, payload: &mut Payload) -> Result<Bytes> {
        if let Some(bytes) = payload.as_bytes() {
            return Ok(self.copy(bytes));
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        payload.json()?.write_to(&mut scratch)?;
        let copy = self.copy(&scratch);
        self.scratch = scratch;
        Ok(copy)
    }
}
