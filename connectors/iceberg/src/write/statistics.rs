//! Derives a file's column statistics from its Parquet footer. No I/O.
//!
//! The `iceberg` crate's file writer ignores the bounds of a row group that has a long string, so readers
//! would skip files that hold matching rows. It also does not mark UUID columns as such.

use iceberg::spec::{Datum, PrimitiveType};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::statistics::Statistics;

use super::layout::Layout;
use crate::commit::manifest::FileEntry;

pub(super) fn describe(layout: &Layout, footer: &ParquetMetaData) -> FileEntry {
    let groups = footer.row_groups();
    let mut entry = FileEntry {
        rows: footer.file_metadata().num_rows().unsigned_abs(),
        split_offsets: groups
            .iter()
            .filter_map(|group| Some(group.columns().first()?.byte_range().0.cast_signed()))
            .collect(),
        ..FileEntry::default()
    };
    for (index, column) in footer.file_metadata().schema_descr().columns().iter().enumerate() {
        let id = column.self_type().get_basic_info().id();
        let chunks: Vec<_> = groups.iter().map(|group| group.column(index)).collect();
        if !layout.counted.contains(&id) {
            continue;
        }
        entry.column_sizes.insert(id, chunks.iter().map(|chunk| chunk.compressed_size()).sum());
        // Iceberg has no statistics for the values in lists and maps.
        if column.max_rep_level() > 0 {
            continue;
        }
        entry.value_counts.insert(id, chunks.iter().map(|chunk| chunk.num_values()).sum());
        entry.null_counts.extend(
            chunks
                .iter()
                .map(|chunk| null_count(chunk))
                .sum::<Option<i64>>()
                .map(|nulls| (id, nulls)),
        );
        let kind =
            layout.schema.field_by_id(id).and_then(|field| field.field_type.as_primitive_type());
        if let Some((lower, upper)) =
            kind.filter(|_| layout.bounded.contains(&id)).and_then(|kind| bounds(&chunks, kind))
        {
            entry.lower_bounds.insert(id, lower);
            entry.upper_bounds.insert(id, upper);
        }
    }
    entry
}

fn null_count(chunk: &ColumnChunkMetaData) -> Option<i64> {
    chunk.statistics()?.null_count_opt().map(u64::cast_signed)
}

/// Returns `None` unless every chunk with a value has bounds. Parquet shortens long strings such that
/// they are still bounds.
fn bounds(chunks: &[&ColumnChunkMetaData], kind: &PrimitiveType) -> Option<(Vec<u8>, Vec<u8>)> {
    /// A string that cannot be shortened, such as one of only the highest character, is left whole.
    const MAX_BYTES: usize = 256;
    let (mut lower, mut upper) = (None::<Datum>, None::<Datum>);
    for chunk in chunks.iter().filter(|chunk| null_count(chunk) != Some(chunk.num_values())) {
        let statistics = chunk.statistics()?;
        let datum = |bytes: Option<&[u8]>| {
            let mut bytes = bytes.filter(|bytes| bytes.len() <= MAX_BYTES)?.to_vec();
            match (kind, statistics) {
                (PrimitiveType::Decimal { .. }, Statistics::Int32(_) | Statistics::Int64(_)) => {
                    bytes.reverse()
                }
                (PrimitiveType::Fixed(length), _) if bytes.len() as u64 != *length => return None,
                // Readers disagree on the order of UUIDs.
                (PrimitiveType::Uuid, _) => return None,
                // The footer does not count NaNs, and without that count, readers take the bounds to cover them.
                (PrimitiveType::Float | PrimitiveType::Double, _) => return None,
                _ => {}
            }
            Datum::try_from_bytes(&bytes, kind.clone()).ok()
        };
        let (least, most) =
            (datum(statistics.min_bytes_opt())?, datum(statistics.max_bytes_opt())?);
        lower = lower.filter(|lower| *lower <= least).or(Some(least));
        upper = upper.filter(|upper| *upper >= most).or(Some(most));
    }
    Some((lower?.to_bytes().ok()?.into_vec(), upper?.to_bytes().ok()?.into_vec()))
}
