//! An HTTP client for Shardgate connectors. Your connector may use it too.
//!
//! Put [`Auth`] and [`Tls`] in your config struct to offer the same `auth` and `tls` keys as the
//! built-in connectors. The [`Client`] follows no redirect, limits each response's time and size, and
//! keeps URLs and credentials out of its errors.
//!
//! ```no_run
//! use shardgate_api::Context;
//! use shardgate_http::{Client, Method, Request, Settings, parse_url};
//!
//! # async fn example(context: &Context) -> Result<(), Box<dyn std::error::Error>> {
//! let url = parse_url("https://hooks.example/orders")?;
//! let client = Client::new(Settings::default(), &[&url], context)?;
//! let response = client.send(Request::new(Method::POST, url).json(b"{}".to_vec())).await?;
//! assert!(response.status.is_success());
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod answer;
mod auth;
mod client;
mod message;
mod tls;

pub use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
pub use reqwest::{Method, StatusCode, Url};

pub use self::answer::NoResponse;
pub use self::auth::{Auth, AuthKind};
pub use self::client::{Client, Settings};
pub use self::message::{Compression, Request, Response, escape_for_url, host_of, parse_url};
pub use self::tls::Tls;
