//! Authenticates callers, and checks their permissions.

use std::collections::BTreeMap;

use hyper::http::request::Parts;
use jiff::Timestamp;

use crate::policy::Policy;
use crate::signature::Signature;
use crate::wire::{Exception, header, refuse};

/// A user of [`crate::ACCOUNT`], or a role's session.
#[derive(Clone)]
pub(crate) struct Caller {
    pub account: String,
    /// The role's ARN. `None` for a user.
    pub role: Option<String>,
}

pub(crate) struct Credentials {
    pub caller: Caller,
    pub secret: String,
    /// Empty for long-term credentials.
    pub token: String,
    pub expiry: Timestamp,
}

#[derive(Default)]
pub(crate) struct Identities {
    /// Keyed by access key ID.
    pub credentials: BTreeMap<String, Credentials>,
    /// Keyed by role. A caller without a policy may do everything.
    pub policies: BTreeMap<Option<String>, Policy>,
}

impl Identities {
    pub(crate) fn add_user(&mut self, access_key: &str, secret: &str, token: &str) {
        let credentials = Credentials {
            caller: Caller { account: crate::ACCOUNT.to_owned(), role: None },
            secret: secret.to_owned(),
            token: token.to_owned(),
            expiry: Timestamp::MAX,
        };
        self.credentials.insert(access_key.to_owned(), credentials);
    }

    /// Verifies the signature of a request to `service`, and returns the caller.
    pub(crate) fn authenticate(
        &self,
        head: &Parts,
        body: &[u8],
        service: &str,
        now: Timestamp,
    ) -> Result<Caller, Exception> {
        let Some(signature) = Signature::parse(head) else {
            return refuse("MissingAuthenticationTokenException", "The request is not signed");
        };
        let known = self.credentials.get(signature.access_key);
        let Some(known) = known.filter(|known| known.token == header(head, "x-amz-security-token"))
        else {
            return refuse(
                "UnrecognizedClientException",
                "The security token included in the request is invalid",
            );
        };
        if known.expiry < now {
            return refuse(
                "ExpiredTokenException",
                "The security token included in the request is expired",
            );
        }
        signature.verify(head, body, service, &known.secret, now)?;
        Ok(known.caller.clone())
    }

    pub(crate) fn allows(&self, caller: &Caller, action: &str, resource: &str) -> bool {
        self.policies.get(&caller.role).is_none_or(|policy| policy.allows(action, resource))
    }
}
