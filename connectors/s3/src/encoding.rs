//! Encodes records into an object's bytes, as lines or as the rows of a Parquet file.

use std::io::{self, Read};
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::{Record, Result};
#[cfg(feature = "parquet")]
use shardgate_formats::parquet::{self, Parquet, ParquetFile, Rows, Table};

/// The approximate memory of a compressor for a small object.
const COMPRESSOR_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    /// A line for each value, which must be JSON.
    #[default]
    Jsonl,
    /// A line with each value's bytes, unchanged.
    Raw,
    /// A line for each record: a JSON object with topic, timestamp, key, value and headers.
    Envelope,
    /// A row for each value, which must be a JSON object.
    #[cfg(feature = "parquet")]
    Parquet,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Compression {
    /// No compression.
    None,
    /// gzip.
    Gzip,
    /// Zstandard.
    Zstd,
    /// Snappy. Only for Parquet.
    Snappy,
}

#[derive(Clone)]
pub(crate) enum Encoding {
    Lines(shardgate_lines::Format),
    #[cfg(feature = "parquet")]
    Parquet(Parquet),
}

impl Encoding {
    /// The maximum memory for encoding one record. Parquet needs three copies: parsed, converted
    /// and laid out in columns.
    pub(crate) fn record_memory(&self) -> usize {
        match self {
            Self::Lines(_) => 0,
            #[cfg(feature = "parquet")]
            Self::Parquet(_) => 3 * (32 << 20),
        }
    }
}

/// The encoding state of one writer.
pub(crate) enum Encoder {
    Lines(shardgate_lines::Format),
    #[cfg(feature = "parquet")]
    Parquet(Rows),
}

/// The format that all records of one object share.
#[derive(Clone)]
pub(crate) enum Content {
    Lines(shardgate_lines::Format),
    #[cfg(feature = "parquet")]
    Parquet(std::sync::Arc<Table>),
}

impl Encoder {
    pub(crate) fn new(encoding: Encoding) -> Self {
        match encoding {
            Encoding::Lines(format) => Self::Lines(format),
            #[cfg(feature = "parquet")]
            Encoding::Parquet(parquet) => Self::Parquet(Rows::new(parquet)),
        }
    }

    /// Replaces `out` with the bytes to spool for `record`. The inner error rejects the record.
    #[cfg_attr(not(feature = "parquet"), allow(unused_variables))]
    pub(crate) async fn write(
        &mut self,
        record: &Record,
        read_at: Instant,
        out: &mut Vec<u8>,
    ) -> Result<Result<Content, String>> {
        out.clear();
        Ok(match self {
            Self::Lines(format) => format.write(record, out).map(|()| Content::Lines(*format)),
            #[cfg(feature = "parquet")]
            Self::Parquet(rows) => rows.write(record, read_at, out).await?.map(Content::Parquet),
        })
    }
}

impl Content {
    /// Records can share an object only if their ids are equal. An id is unique only among the
    /// contents that exist at the same time.
    pub(crate) fn id(&self) -> usize {
        match self {
            Self::Lines(_) => 0,
            #[cfg(feature = "parquet")]
            Self::Parquet(table) => std::sync::Arc::as_ptr(table).addr(),
        }
    }

    pub(crate) fn extension(&self, compression: Compression) -> String {
        match (self, compression) {
            (Self::Lines(format), Compression::Gzip) => format!("{}.gz", format.extension()),
            (Self::Lines(format), Compression::Zstd) => format!("{}.zst", format.extension()),
            (Self::Lines(format), _) => format.extension().into(),
            #[cfg(feature = "parquet")]
            (Self::Parquet(_), _) => "parquet".into(),
        }
    }

    /// The approximate memory that [`pack`](Self::pack) needs for `bytes` spooled bytes.
    #[cfg_attr(not(feature = "parquet"), allow(unused_variables))]
    pub(crate) fn packing_memory(&self, bytes: u64) -> usize {
        match self {
            Self::Lines(_) => COMPRESSOR_BYTES,
            #[cfg(feature = "parquet")]
            Self::Parquet(_) => {
                COMPRESSOR_BYTES + (8 * bytes as usize).min(3 * parquet::GROUP_BYTES)
            }
        }
    }

    /// Returns a reader of the finished object. `spooled` must yield exactly `bytes` bytes.
    pub(crate) fn pack(
        &self,
        spooled: impl Read + Send + 'static,
        bytes: u64,
        compression: Compression,
    ) -> io::Result<Box<dyn Read + Send>> {
        Ok(match (self, compression) {
            (Self::Lines(_), Compression::Gzip) => {
                Box::new(flate2::read::GzEncoder::new(spooled, flate2::Compression::default()))
            }
            (Self::Lines(_), Compression::Zstd) => {
                let mut encoder = zstd::stream::read::Encoder::new(spooled, 0)?;
                // Knowing the size lets the encoder use less memory for a small object.
                encoder.set_pledged_src_size(Some(bytes))?;
                encoder.include_checksum(true)?;
                Box::new(encoder)
            }
            (Self::Lines(_), _) => Box::new(spooled),
            #[cfg(feature = "parquet")]
            (Self::Parquet(table), _) => {
                let codec = match compression {
                    Compression::None => parquet::Compression::UNCOMPRESSED,
                    Compression::Gzip => parquet::Compression::GZIP(Default::default()),
                    Compression::Zstd => parquet::Compression::ZSTD(Default::default()),
                    Compression::Snappy => parquet::Compression::SNAPPY,
                };
                Box::new(ParquetFile::new(table, spooled, codec)?)
            }
        })
    }
}
