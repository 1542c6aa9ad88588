//! Converts buffered rows into the bytes of a Parquet file.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

pub use parquet::basic::Compression;
use parquet::basic::Type as Physical;
use parquet::column::writer::ColumnWriter;
use parquet::data_type::{ByteArray, FixedLenByteArray};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use shardgate_api::Bytes;

use super::columns::Table;
use super::row::SLICE_BYTES;
use crate::codec::wire::Input;

/// The memory limit of a row group. A group ends when its rows and the slices of their strings take
/// this many bytes.
pub const GROUP_BYTES: usize = 8 << 20;

/// A Parquet file that is produced as it is [read](Read), one row group at a time.
///
/// Reading blocks, so do it on a blocking thread.
pub struct ParquetFile<R> {
    rows: BufReader<R>,
    /// The writer's queue holds the output that the caller has not read yet.
    writer: SerializedFileWriter<VecDeque<u8>>,
    is_finished: bool,
}

/// One column of a row group.
#[derive(Default)]
struct Chunk {
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    /// The fixed-size values, concatenated.
    numbers: Vec<u8>,
    slices: Vec<ByteArray>,
}

impl<R: Read> ParquetFile<R> {
    /// Starts a file with the columns of `table`. `rows` must yield the concatenated rows that
    /// [`Rows::write`](super::Rows::write) made for that table.
    pub fn new(table: &Table, rows: R, compression: Compression) -> io::Result<Self> {
        // Page indexes are disabled, because they would stay in memory until the end of the file.
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        let writer = SerializedFileWriter::new(
            VecDeque::new(),
            Arc::clone(&table.schema),
            properties.build().into(),
        )?;
        Ok(Self { rows: BufReader::with_capacity(64 << 10, rows), writer, is_finished: false })
    }

    fn read_group(&mut self) -> io::Result<Vec<Chunk>> {
        let columns = self.writer.schema_descr().columns();
        let (mut chunks, mut bytes): (Vec<_>, _) =
            (columns.iter().map(|_| Chunk::default()).collect(), 0);
        while bytes < GROUP_BYTES && !self.rows.fill_buf()?.is_empty() {
            let mut length = [0; 4];
            self.rows.read_exact(&mut length)?;
            let mut row = vec![0; u32::from_le_bytes(length) as usize];
            self.rows.read_exact(&mut row)?;
            bytes += row.len();
            let row = Bytes::from(row);
            let (mut input, damaged) = (Input(&row), |_| io::Error::other("a row is damaged"));
            while let Ok([low, high, definition, repetition]) = input.array() {
                let index = usize::from(u16::from_le_bytes([low, high]));
                let (column, chunk) = (&columns[index], &mut chunks[index]);
                chunk.definitions.push(definition.into());
                chunk.repetitions.push(repetition.into());
                let size = match column.physical_type() {
                    _ if i16::from(definition) < column.max_def_level() => 0,
                    Physical::BOOLEAN => 1,
                    Physical::INT32 | Physical::FLOAT => 4,
                    Physical::INT64 | Physical::DOUBLE => 8,
                    _ => {
                        let length = u32::from_le_bytes(input.array().map_err(damaged)?);
                        chunk.slices.push(
                            row.slice_ref(input.take(length as usize).map_err(damaged)?).into(),
                        );
                        bytes += SLICE_BYTES;
                        0
                    }
                };
                chunk.numbers.extend_from_slice(input.take(size).map_err(damaged)?);
            }
        }
        Ok(chunks)
    }

    fn write_group(&mut self, chunks: Vec<Chunk>) -> io::Result<()> {
        fn each<const N: usize, T>(numbers: &[u8], read: fn([u8; N]) -> T) -> Vec<T> {
            numbers.as_chunks().0.iter().copied().map(read).collect()
        }
        let mut group = self.writer.next_row_group()?;
        for Chunk { definitions, repetitions, numbers, slices } in chunks {
            let Some(mut column) = group.next_column()? else { break };
            macro_rules! put {
                ($writer:ident, $values:expr) => {
                    $writer.write_batch(&$values, Some(&definitions), Some(&repetitions))?
                };
            }
            match column.untyped() {
                ColumnWriter::BoolColumnWriter(to) => put!(to, each(&numbers, |[flag]| flag == 1)),
                ColumnWriter::Int32ColumnWriter(to) => put!(to, each(&numbers, i32::from_le_bytes)),
                ColumnWriter::Int64ColumnWriter(to) => put!(to, each(&numbers, i64::from_le_bytes)),
                ColumnWriter::FloatColumnWriter(to) => put!(to, each(&numbers, f32::from_le_bytes)),
                ColumnWriter::DoubleColumnWriter(to) => {
                    put!(to, each(&numbers, f64::from_le_bytes))
                }
                ColumnWriter::ByteArrayColumnWriter(to) => put!(to, slices),
                ColumnWriter::FixedLenByteArrayColumnWriter(to) => {
                    put!(to, slices.into_iter().map(FixedLenByteArray::from).collect::<Vec<_>>())
                }
                ColumnWriter::Int96ColumnWriter(_) => unreachable!("no table has such a column"),
            };
            column.close()?;
        }
        group.close()?;
        self.writer.flush()
    }
}

impl<R: Read> Read for ParquetFile<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.writer.inner().is_empty() && !self.is_finished {
            self.is_finished = self.rows.fill_buf()?.is_empty();
            if self.is_finished {
                self.writer.finish()?;
            } else {
                let chunks = self.read_group()?;
                self.write_group(chunks)?;
            }
        }
        self.writer.inner_mut().read(buffer)
    }
}
