//! The record format of the Kinesis Producer Library (KPL).

pub(crate) mod aggregate;
mod protobuf;
