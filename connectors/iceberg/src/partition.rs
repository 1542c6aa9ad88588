//! The `partition_by` key, and the partition that a row belongs to. No I/O.

use iceberg::spec::{
    Datum, PartitionField, PrimitiveLiteral, PrimitiveType, Schema, Transform, Type,
};
use iceberg::transform::{BoxedTransformFunction, create_transform_function};
use shardgate_api::config::ConfigError;
use shardgate_formats::parquet::Table;

/// Each manifest and each checkpoint repeats partition values.
const MAX_VALUE_BYTES: usize = 1024;

const MICROS_PER_DAY: i64 = 86_400_000_000;

/// The `iceberg` crate cannot find the year of a later or an earlier day.
const MAX_DAYS: u32 = 90_000_000;

/// One item of `partition_by`.
#[derive(Debug, PartialEq)]
pub(crate) struct PartitionTerm {
    /// With dots for a nested field.
    pub column: String,
    pub transform: Transform,
}

impl PartitionTerm {
    pub(crate) fn parse_all(texts: &[String]) -> Result<Vec<Self>, ConfigError> {
        let mut terms = Vec::<Self>::new();
        for text in texts {
            let term = Self::parse(text).ok_or_else(|| {
                ConfigError::new(format!(
                    "`{text}` is none of COLUMN, `year(COLUMN)`, `month(COLUMN)`, `day(COLUMN)`, `hour(COLUMN)`, \
                     `bucket(N, COLUMN)` and `truncate(N, COLUMN)`. In a YAML list, put an item with a comma in quotes"
                ))
            })?;
            let repeats = |other: &Self| {
                other.name() == term.name()
                    || other.column == term.column && other.is_by_time() && term.is_by_time()
            };
            if terms.iter().any(repeats) {
                return Err(ConfigError::new(format!(
                    "`{text}` repeats an earlier item; keep the finer one"
                )));
            }
            terms.push(term);
        }
        Ok(terms)
    }

    fn parse(text: &str) -> Option<Self> {
        let (function, arguments) = match text.trim().split_once('(') {
            Some((function, rest)) => (function.trim().to_lowercase(), rest.strip_suffix(')')?),
            None => ("identity".into(), text),
        };
        let number =
            |text: &str| text.parse().ok().filter(|number| (1..=i32::MAX as u32).contains(number));
        // Spark puts the number first, and Trino and Kafka Connect put it last.
        let (column, number) = match Vec::from_iter(arguments.split(',').map(str::trim))[..] {
            [column] => (column, None),
            [first, second] if number(first).is_some() => (second, number(first)),
            [first, second] => (first, Some(number(second)?)),
            _ => return None,
        };
        let transform = match (&*function, number) {
            ("identity", None) => Transform::Identity,
            ("year" | "years", None) => Transform::Year,
            ("month" | "months", None) => Transform::Month,
            ("day" | "days", None) => Transform::Day,
            ("hour" | "hours", None) => Transform::Hour,
            ("bucket", Some(count)) => Transform::Bucket(count),
            ("truncate", Some(width)) => Transform::Truncate(width),
            _ => return None,
        };
        (!column.is_empty() && !column.contains(['(', ')']))
            .then(|| Self { column: column.into(), transform })
    }

    pub(crate) fn is_by_time(&self) -> bool {
        matches!(
            self.transform,
            Transform::Year | Transform::Month | Transform::Day | Transform::Hour
        )
    }

    /// The name of the partition field, as Iceberg's Java library would choose it.
    pub(crate) fn name(&self) -> String {
        match self.transform {
            Transform::Identity => self.column.clone(),
            Transform::Bucket(_) => format!("{}_bucket", self.column),
            Transform::Truncate(_) => format!("{}_trunc", self.column),
            by_time => format!("{}_{by_time}", self.column),
        }
    }
}

/// Computes one field of a table's partition spec.
pub(crate) struct Partitioner {
    pub field: PartitionField,
    pub result_type: PrimitiveType,
    source_type: PrimitiveType,
    source_name: String,
    /// See [`Table::value`]. `None` if the value is always null.
    path: Option<Vec<usize>>,
    function: BoxedTransformFunction,
}

impl Partitioner {
    pub(crate) fn new(
        field: &PartitionField,
        schema: &Schema,
        path: Option<Vec<usize>>,
    ) -> Result<Self, String> {
        let unsupported = |cause: &dyn std::fmt::Display| {
            format!("its partition field `{}` is not supported: {cause}", field.name)
        };
        let source = schema
            .field_by_id(field.source_id)
            .and_then(|source| source.field_type.as_primitive_type());
        let source_type = match (source, field.transform) {
            (_, Transform::Bucket(0) | Transform::Truncate(0)) => {
                return Err(unsupported(&"its number is 0"));
            }
            (Some(source), _) => source.clone(),
            (None, Transform::Void) => PrimitiveType::Int,
            (None, _) => return Err(unsupported(&"its column is gone")),
        };
        let result = field.transform.result_type(&Type::Primitive(source_type.clone()));
        let result = result.map_err(|error| unsupported(&error.message()))?;
        Ok(Self {
            field: field.clone(),
            result_type: result.as_primitive_type().unwrap_or(&source_type).clone(),
            source_name: schema.name_by_field_id(field.source_id).unwrap_or_default().into(),
            path: path.filter(|_| field.transform != Transform::Void),
            function: create_transform_function(&field.transform)
                .map_err(|error| unsupported(&error.message()))?,
            source_type,
        })
    }

    /// The error is the reason to reject the record.
    pub(crate) fn value(&self, table: &Table, row: &[u8]) -> Result<Option<Datum>, String> {
        let Some(bytes) = self.path.as_ref().and_then(|path| table.value(row, path)) else {
            return Ok(None);
        };
        let refused =
            |reason: &str| format!("the field `{}` {reason}", self.source_name.escape_debug());
        let value =
            self.transform(bytes).ok_or_else(|| refused("is out of range for its partition"))?;
        match value.literal() {
            PrimitiveLiteral::String(text) if text.len() > MAX_VALUE_BYTES => {}
            PrimitiveLiteral::Binary(bytes) if bytes.len() > MAX_VALUE_BYTES => {}
            _ => return Ok(Some(value)),
        }
        Err(refused(&format!(
            "has more than the {MAX_VALUE_BYTES} bytes that a partition's value may have"
        )))
    }

    fn transform(&self, in_row: &[u8]) -> Option<Datum> {
        use PrimitiveLiteral::{Binary, Int, Int128, Long};
        let result = |bytes: &[u8]| Datum::try_from_bytes(bytes, self.result_type.clone()).ok();
        let source = |bytes: &[u8]| Datum::try_from_bytes(bytes, self.source_type.clone()).ok();
        let value = match self.source_type {
            PrimitiveType::Int | PrimitiveType::Date => source(in_row.get(..4)?),
            PrimitiveType::Decimal { .. } => {
                source(&i128::from_le_bytes(in_row.try_into().ok()?).to_be_bytes())
            }
            _ => source(in_row),
        }?;
        // The `iceberg` crate gets these cases wrong or panics, for example just before a midnight of 1969.
        match (self.field.transform, value.literal()) {
            (Transform::Day, Long(micros)) => {
                Some(Datum::date(micros.div_euclid(MICROS_PER_DAY) as i32))
            }
            (Transform::Year | Transform::Month, Int(days)) if days.unsigned_abs() > MAX_DAYS => {
                None
            }
            (Transform::Truncate(width), Int(int)) => {
                int.checked_sub(int.rem_euclid(width.try_into().ok()?)).map(Datum::int)
            }
            (Transform::Truncate(width), Long(long)) => {
                long.checked_sub(long.rem_euclid(width.into())).map(Datum::long)
            }
            (Transform::Truncate(width), Int128(unscaled)) => {
                let PrimitiveType::Decimal { precision, .. } = self.source_type else {
                    return None;
                };
                let truncated = unscaled - unscaled.rem_euclid(width.into());
                result(&truncated.to_be_bytes())
                    .filter(|_| truncated.unsigned_abs() < 10_u128.pow(precision))
            }
            (Transform::Truncate(width), Binary(bytes)) => {
                result(&bytes[..bytes.len().min(width as usize)])
            }
            _ => self.function.transform_literal(&value).ok()?,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_are_read_in_the_spellings_of_spark_and_of_trino() {
        for text in ["bucket(16, id)", " BUCKET( id,16 )"] {
            let expected = PartitionTerm { column: "id".into(), transform: Transform::Bucket(16) };
            assert_eq!(PartitionTerm::parse(text), Some(expected));
        }
        for text in ["bucket(16", "id)", "bucket(0, id)", "day(a, 2)", "week(a)", "day()", ""] {
            assert_eq!(PartitionTerm::parse(text), None, "{text}");
        }
        assert!(PartitionTerm::parse_all(&["day(at)".into(), "hour(at)".into()]).is_err());
    }
}
