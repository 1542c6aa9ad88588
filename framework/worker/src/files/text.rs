//! Reads a small text file, however it was saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Returns the text without its byte order mark, or why it cannot be had.
pub(super) fn read(path: &Path) -> Result<String, String> {
    read_up_to(path, 1)
}

pub(crate) fn read_up_to(path: &Path, mebibytes: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take((mebibytes << 20) + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot be read: {error}"))? as u64 > mebibytes << 20 {
        return Err(format!("is larger than {mebibytes}MiB"));
    }
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty())
    };
    let text = match &bytes[..] {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.filter(|text| !text.contains('\0'))
        .ok_or_else(|| "is not UTF-8 text; save it as UTF-8".into())
}
