//! Who is calling, and STS's AssumeRole.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use crate::wire::{Exception, refuse};

/// A role, which acts in the account of its ARN.
pub struct Role {
    pub arn: String,
    /// What its trust policy asks for.
    pub external_id: Option<String>,
    /// How long its credentials last.
    pub life: Duration,
}

#[derive(Default)]
pub(crate) struct Roles {
    pub known: Vec<Role>,
    /// The account and the expiry of each access key that was given out.
    sessions: BTreeMap<String, (String, Timestamp)>,
}

fn session_token(key: &str) -> String {
    format!("session-token-of-{key}")
}

impl Roles {
    /// The account of a request. Any key that is not a role's belongs to [`crate::ACCOUNT`], unless
    /// it starts with `wrong`. Signatures are not checked.
    pub(crate) fn caller(&self, authorization: &str, token: &str) -> Result<String, Exception> {
        let credential = authorization.strip_prefix("AWS4-HMAC-SHA256 Credential=");
        let Some((key, _)) = credential.and_then(|credential| credential.split_once('/')) else {
            return refuse("MissingAuthenticationTokenException", "The request is not signed");
        };
        match self.sessions.get(key) {
            Some((_, expiry)) if *expiry < Timestamp::now() => refuse(
                "ExpiredTokenException",
                "The security token included in the request is expired",
            ),
            Some((account, _)) if token == session_token(key) => Ok(account.clone()),
            None if !key.starts_with("wrong") => Ok(crate::ACCOUNT.to_owned()),
            _ => refuse(
                "UnrecognizedClientException",
                "The security token included in the request is invalid",
            ),
        }
    }

    /// Answers AssumeRole, in XML.
    pub(crate) fn assume(&mut self, form: &[u8]) -> Result<String, Exception> {
        let form: BTreeMap<_, _> = form_urlencoded::parse(form).collect();
        let field = |name| form.get(name).map(|value| &**value);
        let role = self.known.iter().find(|role| {
            field("Action") == Some("AssumeRole")
                && field("RoleSessionName").is_some()
                && field("RoleArn") == Some(&role.arn)
                && (role.external_id.is_none()
                    || field("ExternalId") == role.external_id.as_deref())
        });
        let Some(role) = role else {
            return refuse(
                "AccessDenied",
                "The caller is not authorized to perform: sts:AssumeRole",
            );
        };
        let (key, expiry) =
            (format!("ASIA{:016}", self.sessions.len()), Timestamp::now() + role.life);
        let answer = format!(
            "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{key}</AccessKeyId>\
             <SecretAccessKey>secret-of-{key}</SecretAccessKey><SessionToken>{}</SessionToken>\
             <Expiration>{expiry:.3}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>",
            session_token(&key),
        );
        let account = role.arn.split(':').nth(4).unwrap_or_default().to_owned();
        self.sessions.insert(key, (account, expiry));
        Ok(answer)
    }
}
