//! Collects rows in Arrow arrays.

use arrow_buffer::{BooleanBufferBuilder, Buffer, MutableBuffer, NullBufferBuilder};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType};

use super::row::read_count;
use crate::codec::error::CodecResult;
use crate::codec::wire::Input;

/// An array that is being filled, with the arrays of its children.
pub(super) struct Builder {
    data_type: DataType,
    validity: NullBufferBuilder,
    values: Values,
}

enum Values {
    Flags(BooleanBufferBuilder),
    /// Values of this many bytes each.
    Fixed(usize, MutableBuffer),
    /// The offset of each value, and their bytes.
    Variable(Vec<i32>, Vec<u8>),
    /// The offset of each list or map, and their items.
    Lists(Vec<i32>, Box<Builder>),
    Structs(Vec<Builder>),
}

impl Builder {
    pub(super) fn new(data_type: &DataType) -> Self {
        let values = match data_type {
            DataType::Boolean => Values::Flags(BooleanBufferBuilder::new(0)),
            DataType::List(item) | DataType::Map(item, _) => {
                Values::Lists(vec![0], Self::new(item.data_type()).into())
            }
            DataType::Struct(fields) => {
                Values::Structs(fields.iter().map(|field| Self::new(field.data_type())).collect())
            }
            DataType::FixedSizeBinary(width) => {
                Values::Fixed(*width as usize, MutableBuffer::new(0))
            }
            other => match other.primitive_width() {
                Some(width) => Values::Fixed(width, MutableBuffer::new(0)),
                None => Values::Variable(vec![0], Vec::new()),
            },
        };
        Self { data_type: data_type.clone(), validity: NullBufferBuilder::new(0), values }
    }

    /// Appends the next cell of `input`. Returns the number of cells, including the nested ones.
    pub(super) fn read(&mut self, input: &mut Input<'_>) -> CodecResult<usize> {
        let count = read_count(input)?;
        self.validity.append(count.is_some());
        let (count, mut cells) = (count.unwrap_or(0), 1);
        match &mut self.values {
            Values::Flags(flags) => flags.append(input.take(count)? == [1]),
            // A row has eight bytes for an integer of any width, the least significant one first.
            Values::Fixed(width, bytes) => match input.take(count)?.get(..*width) {
                Some(value) => bytes.extend_from_slice(value),
                None => bytes.extend_zeros(*width),
            },
            Values::Variable(offsets, bytes) => {
                bytes.extend_from_slice(input.take(count)?);
                offsets.push(bytes.len() as i32);
            }
            Values::Lists(offsets, items) => {
                for _ in 0..count {
                    cells += items.read(input)?;
                }
                offsets.push(items.validity.len() as i32);
            }
            // A row lacks the fields that were added after it was made.
            Values::Structs(fields) => {
                for (index, field) in fields.iter_mut().enumerate() {
                    cells += if index < count {
                        field.read(input)
                    } else {
                        field.read(&mut Input(&[0]))
                    }?;
                }
            }
        }
        Ok(cells)
    }

    pub(super) fn finish(mut self) -> Result<ArrayData, ArrowError> {
        let array = ArrayData::builder(self.data_type).len(self.validity.len());
        let array = array.nulls(self.validity.finish());
        match self.values {
            Values::Flags(mut flags) => array.add_buffer(flags.finish().into_inner()),
            Values::Fixed(_, bytes) => array.add_buffer(bytes.into()),
            Values::Variable(offsets, bytes) => {
                array.add_buffer(Buffer::from_vec(offsets)).add_buffer(Buffer::from_vec(bytes))
            }
            Values::Lists(offsets, items) => {
                array.add_buffer(Buffer::from_vec(offsets)).add_child_data(items.finish()?)
            }
            Values::Structs(fields) => {
                array.child_data(fields.into_iter().map(Self::finish).collect::<Result<_, _>>()?)
            }
        }
        .build()
    }
}
