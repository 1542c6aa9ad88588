//! The record format of the Kinesis Producer Library (KPL).

pub(crate) mod aggregate;
pub(crate) mod packing;
mod protobuf;
