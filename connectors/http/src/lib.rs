//! The `http` sink, which sends records to a URL, at least once.

mod client;
mod config;
mod connect;
mod target;

pub use config::HttpSinkConfig;
