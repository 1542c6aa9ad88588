//! Recognises the names that rotation gives to files. No I/O.

const COMPRESSED: [&str; 5] = [".gz", ".zst", ".xz", ".bz2", ".zip"];

pub(super) fn without_compression(name: &str) -> &str {
    COMPRESSED.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

/// The names from which rotation could have produced `name`, shortest first. For example, `app.log`
/// is an original of `app.log.1`, `app.1.log`, `app.log-20260131` and `app-2026-01-31.log`,
/// compressed or not.
pub(super) fn originals(name: &str) -> Vec<String> {
    let plain = without_compression(name);
    let mut found: Vec<_> = stems(plain).map(str::to_owned).collect();
    if let Some((stem, extension)) = plain.rsplit_once('.') {
        found.extend(stems(stem).map(|stem| format!("{stem}.{extension}")));
    }
    found.extend((plain != name).then(|| plain.to_owned()));
    found.sort_by_key(String::len);
    found
}

/// Each prefix of `text` that is followed by only a number or a date.
fn stems(text: &str) -> impl Iterator<Item = &str> {
    let splits = text.match_indices(['.', '-', '_']).map(|(at, _)| text.split_at(at));
    splits.filter(|(stem, suffix)| !stem.is_empty() && is_counter(suffix)).map(|(stem, _)| stem)
}

fn is_counter(suffix: &str) -> bool {
    let digits = suffix.bytes().filter(u8::is_ascii_digit).count();
    let is_number = suffix.starts_with('.') && digits > 0 && digits == suffix.len() - 1;
    let is_date =
        digits >= 8 && suffix.bytes().all(|byte| byte.is_ascii_digit() || b".-_:T".contains(&byte));
    is_number || is_date
}
