//! Visits the fields of a JSON object without building it.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer as _, MapAccess, Visitor};
use serde_json::value::RawValue;

pub(crate) fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json)
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// Calls `visit` with each field's name and JSON, until `visit` fails. The outer error means that
/// `json` is not an object.
pub(crate) fn each_field<'a>(
    json: &'a [u8],
    visit: impl FnMut(&str, &'a str) -> Result<(), String>,
) -> Result<Result<(), String>, String> {
    struct Fields<F>(F);

    impl<'a, F: FnMut(&str, &'a str) -> Result<(), String>> Visitor<'a> for Fields<F> {
        type Value = Result<(), String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut visited = Ok(());
            while let Some((Name(name), json)) = map.next_entry::<Name<'a>, &RawValue>()? {
                visited = visited.and_then(|()| self.0(&name, json.get()));
            }
            Ok(visited)
        }
    }

    let text = str::from_utf8(without_bom(json)).map_err(|_| "it is not UTF-8")?;
    // The parser's own message would quote a string whole.
    if !text.trim_start().starts_with('{') {
        return Err("it does not begin with `{`".into());
    }
    let mut parser = serde_json::Deserializer::from_str(text);
    let visited =
        parser.deserialize_map(Fields(visit)).and_then(|visited| parser.end().map(|()| visited));
    visited.map_err(|error| error.to_string())
}
