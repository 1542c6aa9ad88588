//! The `decompress` transform, which expands gzip and zstd up to a size limit.

use std::io::{self, Read};

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError};
use shardgate_api::{
    Bytes, Context, Error, Result, Scope, Transform, TransformConfig, Verdict, work,
};

use crate::parts::Record;

const DEFAULT_MAX_SIZE: usize = 16 << 20;
const MAX_SIZE: usize = 30 << 20;

/// Limits the window to 32 MiB. A zstd frame declares how much memory its reader must allocate.
const MAX_WINDOW_LOG: u32 = 25;

/// Decompresses the value.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Decompress {
    /// The compression format. Default: detected from the value's first bytes.
    format: Option<Format>,
    /// A value that decompresses to more than this is rejected. Default: 16MiB.
    max_size: Option<ByteSize>,
    /// Passes an uncompressed value through unchanged, instead of rejecting it.
    #[serde(default)]
    pass_uncompressed: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Format {
    Gzip,
    Zstd,
}

impl Format {
    pub(super) fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }

    /// Decompresses every gzip member or zstd frame in `bytes`, and fails above `max_size`.
    pub(super) fn decompress(self, bytes: &[u8], max_size: Option<ByteSize>) -> Result<Bytes> {
        let max_size = max_size.map_or(DEFAULT_MAX_SIZE, |size| size.0);
        let mut plain = Vec::with_capacity((bytes.len() * 4).min(max_size));
        let mut read =
            |reader: &mut dyn Read| reader.take(max_size as u64 + 1).read_to_end(&mut plain);
        let length = match self {
            Self::Gzip => read(&mut flate2::bufread::MultiGzDecoder::new(bytes)),
            Self::Zstd => zstd::Decoder::with_buffer(bytes).and_then(|mut decoder| {
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                read(&mut decoder)
            }),
        };
        work::spend_on_bytes(plain.len());
        let reason = match length {
            Ok(length) if length <= max_size => return Ok(plain.into()),
            Ok(_) => format!("holds more than `max_size` ({max_size} bytes)"),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => "is cut off".into(),
            Err(error) if error.to_string().contains("too much memory") => {
                "needs a window of more than 32MiB".into()
            }
            Err(error) => format!("cannot be read: {error}"),
        };
        Err(Error::reject(format!("the {} data {reason}", self.name())))
    }
}

pub(super) fn check_max_size(max_size: Option<ByteSize>) -> Result<(), ConfigError> {
    if max_size.is_some_and(|size| !(1..=MAX_SIZE).contains(&size.0)) {
        return Err(ConfigError::new("must be more than zero and at most 30MiB").under("max_size"));
    }
    Ok(())
}

impl TransformConfig for Decompress {
    const TYPE: &'static str = "decompress";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        check_max_size(self.max_size).map(|()| self)
    }
}

impl Transform for Decompress {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let Some(value) = &mut record.value else { return Ok(Verdict::Keep) };
        let bytes = value.bytes()?;
        match Format::of(bytes) {
            Some(found) if self.format.is_none_or(|wanted| wanted == found) => {
                *value = found.decompress(bytes, self.max_size)?.into();
            }
            None if self.pass_uncompressed => {}
            _ => {
                let wanted = self.format.map_or("gzip or zstd", Format::name);
                return Err(Error::reject(format!("the value is not {wanted} data")));
            }
        }
        Ok(Verdict::Keep)
    }
}
