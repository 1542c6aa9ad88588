//! Reads a text file of limited size, in UTF-8 or in UTF-16 with a byte order mark.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Reads a file of up to 1 MiB.
pub(super) fn read(path: &Path) -> Result<String, String> {
    read_up_to(path, 1)
}

/// Returns the text without its byte order mark. An error completes the phrase "the file ...".
pub(crate) fn read_up_to(path: &Path, max_mebibytes: u64) -> Result<String, String> {
    let max_bytes = max_mebibytes << 20;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot be read: {error}"))?;
    if bytes.len() as u64 > max_bytes {
        return Err(format!("is larger than {max_mebibytes}MiB"));
    }
    // A byte order mark overrides UTF-8. UTF-16 without a mark decodes to text with NULs in it.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err("is not UTF-8 text; save it as UTF-8".into());
    }
    Ok(text.into_owned())
}
