//! Explains why MSK closes connections under EKS Pod Identity.
//!
//! Pod Identity gives each set of credentials a new session name, which a client cannot choose.
//! MSK closes a connection that logs in again under another name. librdkafka then connects again
//! with the newest token, so the worker recovers, but the operator sees failed logins.

use std::sync::{Once, OnceLock};

use aws_credential_types::Credentials;
use tracing::warn;

/// EKS sets this variable in a pod that has a Pod Identity.
const TOKEN_FILE: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";

/// In the AWS credential chain, a web identity takes precedence over the container's credentials.
const WEB_IDENTITY: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";

#[derive(Default)]
pub(super) struct RotationWatch {
    first_key_id: OnceLock<String>,
}

impl RotationWatch {
    /// Warns, once for the whole worker, when Pod Identity has replaced the first credentials.
    pub(super) fn observe(&self, credentials: &Credentials) {
        static WARNING: Once = Once::new();
        let key_id = credentials.access_key_id();
        let has_rotated = self.first_key_id.get_or_init(|| key_id.to_owned()) != key_id;
        let is_set = |name| std::env::var_os(name).is_some();
        if has_rotated && is_set(TOKEN_FILE) && !is_set(WEB_IDENTITY) {
            WARNING.call_once(|| {
                warn!(
                    "EKS Pod Identity has renewed the AWS credentials under a new session name. MSK \
                     will close each open connection with \"Cannot change principals\", and the \
                     worker will connect again. To avoid that, set `auth.assume_role`, whose \
                     session name does not change"
                );
            });
        }
    }
}
