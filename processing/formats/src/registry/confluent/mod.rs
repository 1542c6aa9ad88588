//! The client for registries with Confluent's API.

mod calls;
mod connection;
mod login;

pub(super) use self::connection::Connection;
pub(super) use self::login::Auth;
