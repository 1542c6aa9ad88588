//! The `postgres` sink, which commits rows, dead letters and checkpoints in one database
//! transaction.
//!
//! Record data never becomes SQL text. Statements contain only quoted names from the settings and
//! the catalog.

mod client;
mod config;
mod privileges;
mod rows;
mod settings;
mod sink;
mod sink_state;
mod store;
mod table_name;
mod transaction;

pub use config::PostgresSinkConfig;
