//! Converts buffered rows into the bytes of a Parquet file.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use arrow_array::{RecordBatch, StructArray};
use arrow_schema::DataType;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
pub use parquet::basic::Compression;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::Table;
use super::arrays::Builder;
use super::columns::Columns;
use super::row::CELL_BYTES;
use crate::codec::wire::Input;

/// A row group ends at this size, encoded and compressed.
pub const GROUP_BYTES: usize = 8 << 20;

/// Rows are passed to the encoder in batches of about this size.
const BATCH_BYTES: usize = 1 << 20;

/// Each column holds a page and a dictionary until they reach this size.
const PAGE_BYTES: usize = 256 << 10;

/// An empty dictionary already takes tens of KiB, so a wider file has none.
const MAX_DICTIONARIES: usize = 100;

/// A Parquet file that is produced as it is [read](Read), one row group at a time.
///
/// Reading blocks, so do it on a blocking thread.
pub struct ParquetFile<R> {
    rows: BufReader<R>,
    columns: Arc<Columns>,
    /// The writer's queue holds the output that the caller has not read yet.
    writer: ArrowWriter<VecDeque<u8>>,
    next_row: u32,
    /// In descending order.
    skipped_rows: Vec<u32>,
    footer: Option<ParquetMetaData>,
}

impl<R: Read> ParquetFile<R> {
    /// Starts a file with the columns of `table`. `rows` must yield the concatenated rows that were
    /// made for that table.
    pub fn new(table: &Table, rows: R, compression: Compression) -> io::Result<Self> {
        let columns = table.columns();
        // Page indexes are disabled, because they would stay in memory until the end of the file.
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_dictionary_enabled(columns.root.leaves <= MAX_DICTIONARIES)
            .set_data_page_size_limit(PAGE_BYTES)
            .set_dictionary_page_size_limit(PAGE_BYTES)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_parquet_schema(columns.parquet.clone())
            .with_skip_arrow_metadata(true);
        let schema = Arc::clone(&columns.arrow);
        Ok(Self {
            rows: BufReader::with_capacity(64 << 10, rows),
            writer: ArrowWriter::try_new_with_options(VecDeque::new(), schema, options)?,
            columns,
            next_row: 0,
            skipped_rows: Vec::new(),
            footer: None,
        })
    }

    /// Leaves out the rows with these numbers, which count from 0.
    #[must_use]
    pub fn without_rows(self, mut numbers: Vec<u32>) -> Self {
        numbers.sort_unstable_by(|one, other| other.cmp(one));
        Self { skipped_rows: numbers, ..self }
    }

    /// The file's footer with its statistics, once the whole file has been read.
    pub fn footer(&self) -> Option<&ParquetMetaData> {
        self.footer.as_ref()
    }

    fn read_batch(&mut self) -> io::Result<RecordBatch> {
        let mut builder = Builder::new(&DataType::Struct(self.columns.arrow.fields().clone()));
        let (mut row, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES && !self.rows.fill_buf()?.is_empty() {
            let mut length = [0; 4];
            self.rows.read_exact(&mut length)?;
            row.resize(u32::from_le_bytes(length) as usize, 0);
            self.rows.read_exact(&mut row)?;
            if self.skipped_rows.pop_if(|number| *number == self.next_row).is_none() {
                let cells = builder.read(&mut Input(&row));
                bytes += row.len()
                    + CELL_BYTES * cells.map_err(|_| io::Error::other("a row is damaged"))?;
            }
            self.next_row += 1;
        }
        Ok(StructArray::from(builder.finish().map_err(io::Error::other)?).into())
    }
}

impl<R: Read> Read for ParquetFile<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.writer.inner().is_empty() && self.footer.is_none() {
            if self.rows.fill_buf()?.is_empty() {
                self.footer = Some(self.writer.finish()?);
                break;
            }
            let batch = self.read_batch()?;
            self.writer.write(&batch)?;
            if self.writer.in_progress_size() >= GROUP_BYTES {
                self.writer.flush()?;
                self.writer.sync()?;
            }
        }
        self.writer.inner_mut().read(buffer)
    }
}
