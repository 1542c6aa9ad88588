//! Reads and writes varints and lengths.

use crate::codec::error::{CodecError, CodecResult};

/// The unread bytes of a record.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub(crate) fn take(&mut self, length: usize) -> CodecResult<&'a [u8]> {
        self.0.split_off(..length).ok_or_else(cut_off)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> CodecResult<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or_else(cut_off)?;
        self.0 = rest;
        Ok(*first)
    }

    pub(crate) fn varint(&mut self) -> CodecResult<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 && (shift < 63 || byte < 2) {
                return Ok(value);
            }
        }
        Err(CodecError::new("holds a number of more than 64 bits"))
    }

    pub(crate) fn zigzag(&mut self) -> CodecResult<i64> {
        self.varint().map(unzigzag)
    }

    /// Reads a length or an index.
    pub(crate) fn size(&mut self) -> CodecResult<usize> {
        self.zigzag()?.try_into().map_err(|_| CodecError::new("has a negative length or index"))
    }
}

fn cut_off() -> CodecError {
    CodecError::new("is cut off, or claims more bytes than the record has")
}

pub(crate) fn unzigzag(value: u64) -> i64 {
    (value >> 1).cast_signed() ^ -(value & 1).cast_signed()
}

pub(crate) fn put_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub(crate) fn put_zigzag(value: i64, out: &mut Vec<u8>) {
    put_varint((value << 1 ^ value >> 63).cast_unsigned(), out);
}
