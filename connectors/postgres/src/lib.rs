//! The `postgres` sink, which commits rows, dead letters and checkpoints in one database
//! transaction.
//!
//! Record data never becomes SQL text. Values are sent as parameters or as COPY data, and every
//! name is quoted.

mod client;
mod config;
mod connect;
mod privileges;
mod rows;
mod settings;
mod sink;
mod sink_state;
mod store;
mod table;
mod transaction;
mod write;

pub use config::PostgresSinkConfig;
