//! The `postgres` sink: rows, dead letters and checkpoints in one database transaction.
//!
//! Records never become SQL. Statements hold only quoted names from the settings and the catalog.

mod config;
mod connection;
mod errors;
mod ledger;
mod letters;
mod loader;
mod rights;
mod row;
mod row_keys;
mod sink;
mod statement_size;
mod table;
mod time;
mod tls;
mod transaction;
mod url;

pub use config::PostgresSinkConfig;
