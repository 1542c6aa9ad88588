//! The parts of Avro's binary encoding that a manifest needs.

use std::collections::BTreeMap;

pub(super) const MAGIC: &[u8] = b"Obj\x01";

/// Avro's readers use the marker only to check that a block ends where it claims to.
pub(super) const SYNC_MARKER: &[u8; 16] = b"\x93\xc1shardgate\x00\x5e\xf7\x0b\xd2";

/// The index of `null` in a union.
pub(super) const NULL: i64 = 0;

pub(super) fn put_long(out: &mut Vec<u8>, value: i64) {
    let mut zigzag = (value << 1 ^ value >> 63).cast_unsigned();
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

pub(super) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_long(out, bytes.len() as i64);
    out.extend(bytes);
}

pub(super) fn put_optional<T>(
    out: &mut Vec<u8>,
    value: Option<T>,
    put: impl FnOnce(&mut Vec<u8>, T),
) {
    put_long(out, value.is_some().into());
    if let Some(value) = value {
        put(out, value);
    }
}

pub(super) fn put_array<T>(
    out: &mut Vec<u8>,
    items: impl ExactSizeIterator<Item = T>,
    put: impl Fn(&mut Vec<u8>, T),
) {
    if items.len() > 0 {
        put_long(out, items.len() as i64);
    }
    items.for_each(|item| put(out, item));
    put_long(out, 0);
}

pub(super) fn put_map<T>(
    out: &mut Vec<u8>,
    map: &BTreeMap<i32, T>,
    put: impl Fn(&mut Vec<u8>, &T),
) {
    let put_pair = |out: &mut Vec<u8>, (id, value): (&i32, &T)| {
        put_long(out, (*id).into());
        put(out, value);
    };
    put_optional(out, Some(map), |out, map| put_array(out, map.iter(), put_pair));
}

pub(super) fn put_block(out: &mut Vec<u8>, entry: &[u8]) {
    put_long(out, 1);
    put_bytes(out, entry);
    out.extend(SYNC_MARKER);
}

pub(super) fn take_long(input: &mut &[u8]) -> Option<i64> {
    let length = input.iter().take(10).position(|byte| *byte < 0x80)? + 1;
    let zigzag = input
        .split_off(..length)?
        .iter()
        .rfold(0_u64, |rest, byte| rest << 7 | u64::from(byte & 0x7f));
    Some((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
}

pub(super) fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_long(input)?).ok()?;
    input.split_off(..length)
}
