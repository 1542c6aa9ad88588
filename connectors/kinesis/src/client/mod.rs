//! The Kinesis client that the source and the sink share.
//!
//! [`service::ServiceClient`] holds the connections for one region, endpoint and role.
//! [`stream::StreamClient`] makes the calls for one stream through it.

pub(crate) mod access;
pub(crate) mod arn;
mod credentials;
mod endpoint;
pub(crate) mod error;
pub(crate) mod http;
pub(crate) mod response;
pub(crate) mod service;
mod signer;
pub(crate) mod stream;
