//! Line formats for Shardgate sinks, and a JSON encoding of dead letters for stores.
//!
//! The built-in `file`, `stdout` and `s3` sinks use this crate, and your connector may use it too.
//! Put a [`Format`] in your config struct to offer the same `format` key as they do:
//!
//! ```
//! use shardgate_api::{Record, Written};
//! use shardgate_lines::Format;
//!
//! let records = [Record::new(None, Some(r#"{"id":7}"#.into()))];
//! let mut lines = Vec::new();
//! assert_eq!(Format::Jsonl.write_all(&records, &mut lines), Written::All);
//! assert_eq!(lines, b"{\"id\":7}\n");
//! ```
//!
//! | Goal | Use |
//! |---|---|
//! | Write records as lines | [`Format`], or [`json_line`] for one value |
//! | Store a dead letter as one line | [`write_letter`] or [`letter_as_json`], and [`read_letter`] |
//! | Store a dead letter's headers and details in JSON columns | [`headers_as_json`] and [`details_as_json`], [`headers_from_json`] and [`details_from_json`] |
//! | Check a local path for `shardgate check` | [`try_writing`] |

#![warn(missing_docs)]

mod access;
mod dead_letter;
mod fields;
mod format;

pub use self::access::try_writing;
pub use self::dead_letter::{
    details_as_json, details_from_json, letter_as_json, read_letter, write_letter,
};
pub use self::fields::{headers_as_json, headers_from_json};
pub use self::format::{Format, json_line};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
