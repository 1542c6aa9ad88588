//! Reads and writes the fields of a protobuf message one at a time, without allocating.
//!
//! A generated decoder would build every sub-record of an aggregate at once. For millions of empty
//! sub-records, that takes twenty times the aggregate's size in memory.

pub(crate) struct Malformed;

pub(crate) enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Fixed,
}

/// Consumes the first field of `message`, and returns its field number and value.
#[inline(always)]
pub(crate) fn take_field<'a>(message: &mut &'a [u8]) -> Result<(u64, Field<'a>), Malformed> {
    let tag = take_varint(message)?;
    let field = match tag & 7 {
        0 => Field::Number(take_varint(message)?),
        1 => take(message, 8).map(|_| Field::Fixed)?,
        2 => Field::Bytes(take_varint(message).and_then(|length| take(message, length))?),
        5 => take(message, 4).map(|_| Field::Fixed)?,
        _ => return Err(Malformed),
    };
    if tag >> 3 == 0 { Err(Malformed) } else { Ok((tag >> 3, field)) }
}

fn take<'a>(message: &mut &'a [u8], length: u64) -> Result<&'a [u8], Malformed> {
    message.split_off(..usize::try_from(length).map_err(|_| Malformed)?).ok_or(Malformed)
}

#[inline(always)]
fn take_varint(message: &mut &[u8]) -> Result<u64, Malformed> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *message.split_off_first().ok_or(Malformed)?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err(Malformed)
}

/// Appends the tag and the length of a field with a number below 16. Its bytes must follow.
pub(crate) fn begin_field(message: &mut Vec<u8>, number: u8, length: usize) {
    message.push(number << 3 | 2);
    let mut rest = length;
    while rest >= 0x80 {
        message.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    message.push(rest as u8);
}

/// The size of such a field with `length` bytes.
pub(crate) fn field_size(length: usize) -> usize {
    2 + length.max(1).ilog2() as usize / 7 + length
}
