//! Turns records into rows of the user's tables.

pub(crate) mod cell;
pub(crate) mod fields;
pub(crate) mod keys;
pub(crate) mod mapper;
pub(crate) mod time;
