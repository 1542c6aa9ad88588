//! The connection to the server: its URL, TLS, deadlines and errors.

pub(crate) mod connection;
pub(crate) mod errors;
mod jdbc;
pub(crate) mod statement_size;
pub(crate) mod tls;
pub(crate) mod url;
