//! AWS configuration for Shardgate connectors: region, endpoint, proxy, credentials and IAM roles.
//!
//! A connector that uses this crate takes the same `region`, `endpoint` and `assume_role` keys as
//! the built-in connectors, and finds credentials in the same way.
//!
//! ```no_run
//! use shardgate_aws::{Access, allow};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! // Fill this from the connector's configuration, and validate it when the connector is built.
//! let access = Access { region: Some("eu-west-1".into()), ..Access::default() };
//! access.check()?;
//!
//! // Return these permissions from the connector's `needs` method.
//! let queue = "arn:aws:sqs:eu-west-1:123456789012:orders".to_owned();
//! let needs = allow(access.role(), [(vec!["sqs:ReceiveMessage"], queue)]);
//!
//! // Build any AWS SDK client from this, for example with `aws_sdk_sqs::Client::new(&config)`.
//! let config = access.load().await?;
//! # Ok(())
//! # }
//! ```
//!
//! | Purpose | Items |
//! |---|---|
//! | Validate settings and load the SDK's configuration | [`Access`], [`AssumeRole`], [`check_region`], [`load`] |
//! | Declare IAM permissions | [`allow`], [`partition()`] |
//! | Report errors | [`explain()`], [`proxy_advice`] |
//! | Use a client other than the SDK's | [`configured_endpoint`], [`dns_suffix`], [`Signer`] |

#![warn(missing_docs)]

mod access;
mod chain;
mod endpoint;
mod explain;
mod json_service;
mod login;
mod partition;
mod policy;
mod profile;
mod proxy;
mod role;
mod secrets;
mod signer;
mod web_identity;

pub use crate::access::{Access, check_region};
pub use crate::chain::load;
pub use crate::endpoint::configured_endpoint;
pub use crate::explain::explain;
#[doc(hidden)]
pub use crate::json_service::{JsonResponse, JsonService};
pub use crate::partition::{dns_suffix, partition};
pub use crate::policy::allow;
pub use crate::proxy::proxy_advice;
pub use crate::role::AssumeRole;
#[doc(hidden)]
pub use crate::secrets::SecretStore;
pub use crate::signer::Signer;

/// The default name of a role session.
///
/// The SDK's default name contains the current time. The name is part of the principal, and MSK
/// closes a connection that re-authenticates as a different principal.
const SESSION_NAME: &str = "shardgate";
