//! TLS and SASL.

mod auth;
mod msk;
mod oauth;
mod pod_identity;
mod tls;
mod token;

use shardgate_api::config::ConfigError;

pub use auth::Auth;
pub(crate) use msk::region_of;
pub use tls::Tls;
pub(crate) use token::{Renewal, Tokens};

/// librdkafka's properties, whose values may be secret.
pub(crate) type Settings = Vec<(&'static str, String)>;

/// Refuses a file that cannot be opened, which librdkafka would report with its path. The "path"
/// may be a secret that was meant to be the file's content.
fn check_readable(key: &str, path: &str) -> Result<(), ConfigError> {
    let cause = match std::fs::metadata(path) {
        _ if path.contains("-----BEGIN") => "expected the file's path, not its content".to_owned(),
        Ok(found) if !found.is_file() => "this is not a file".to_owned(),
        found => match found.and_then(|_| std::fs::File::open(path)) {
            Ok(_) => return Ok(()),
            Err(error) => format!("the file cannot be read: {error}"),
        },
    };
    Err(ConfigError::new(cause).under(key))
}
