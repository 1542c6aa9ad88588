//! How connectors reach AWS: the region, the endpoint, the proxy, and credentials or a role.

mod access;
mod chain;
mod endpoint;
mod explain;
mod login;
mod partition;
mod policy;
mod profile;
mod proxy;
mod role;
mod web_identity;

pub use crate::access::{Access, check_region};
pub use crate::chain::load;
pub use crate::endpoint::configured_endpoint;
pub use crate::explain::explain;
pub use crate::partition::{dns_suffix, partition};
pub use crate::policy::allow;
pub use crate::proxy::proxy_advice;
pub use crate::role::AssumeRole;

/// The name of every role session that the user has not named.
///
/// The SDK's default name holds the current time. The name is part of the principal, and MSK closes
/// a connection that logs in again as another principal.
const SESSION_NAME: &str = "shardgate";
