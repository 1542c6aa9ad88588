//! Implements the AssumeRole call of STS.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use crate::identity::{Caller, Credentials};
use crate::service::Service;
use crate::wire::{Exception, refuse};

/// An IAM role. Its sessions belong to the account in its ARN.
pub struct Role {
    pub arn: String,
    /// The external ID that the role's trust policy requires.
    pub external_id: Option<String>,
    /// The lifetime of the role's credentials.
    pub life: Duration,
}

impl Service {
    /// Handles AssumeRole, and returns the XML response.
    pub(crate) fn assume_role(
        &mut self,
        form: &[u8],
        caller: &Caller,
    ) -> Result<String, Exception> {
        let form: BTreeMap<_, _> = form_urlencoded::parse(form).collect();
        let field = |name| form.get(name).map(|value| &**value);
        let role = self.roles.iter().find(|role| {
            field("Action") == Some("AssumeRole")
                && field("RoleSessionName").is_some()
                && field("RoleArn") == Some(&role.arn)
                && (role.external_id.is_none()
                    || field("ExternalId") == role.external_id.as_deref())
                && self.identities.allows(caller, "sts:AssumeRole", &role.arn)
        });
        let Some(role) = role else {
            return refuse(
                "AccessDenied",
                "The caller is not authorized to perform: sts:AssumeRole",
            );
        };
        let key = format!("ASIA{:016}", self.identities.credentials.len());
        let (secret, token) = (format!("secret-of-{key}"), format!("session-token-of-{key}"));
        let expiry = Timestamp::now() + role.life;
        let answer = format!(
            "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{key}</AccessKeyId>\
             <SecretAccessKey>{secret}</SecretAccessKey><SessionToken>{token}</SessionToken>\
             <Expiration>{expiry:.3}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>",
        );
        let account = role.arn.split(':').nth(4).unwrap_or_default().to_owned();
        let caller = Caller { account, role: Some(role.arn.clone()) };
        self.identities.credentials.insert(key, Credentials { caller, secret, token, expiry });
        Ok(answer)
    }
}
