//! Turns the `tls` and `auth` config keys into librdkafka settings and SASL tokens.

mod auth;
mod login;
mod msk;
mod pod_identity;
mod tls;
mod token;

use shardgate_api::config::ConfigError;

pub use auth::Auth;
pub(crate) use login::{ClientLogin, Login};
pub(crate) use msk::region_of;
pub use tls::Tls;
pub(crate) use token::{TokenSupply, Tokens};

/// librdkafka's properties, whose values may be secret.
pub(crate) type Settings = Vec<(&'static str, String)>;

/// Fails if the file cannot be opened, without quoting the path as librdkafka would. The user may
/// have put the secret itself where its path belongs.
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
