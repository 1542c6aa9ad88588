//! Turns records into rows of the user's table, and writes them.

pub(crate) mod keys;
pub(crate) mod mapper;
pub(crate) mod table;
pub(crate) mod time;
pub(crate) mod writer;
