//! Keeps secrets out of REST responses and the status topic.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::expand::{Reference, each_text, expand, look_up};

/// What a response shows in place of a secret. Kafka Connect uses the same text.
pub(crate) const MASK: &str = "[hidden]";

/// Shorter values are not scrubbed, because replacing them would only garble a message.
const MIN_SECRET_BYTES: usize = 4;

/// Whether the unexpanded `value` contains a literal secret. `key` is the last part of its key.
pub(crate) fn is_literal(key: &str, value: &str) -> bool {
    const PARTS: [&str; 13] = [
        "authorization",
        "api-key",
        "apikey",
        "cookie",
        "signature",
        "password",
        "secret",
        "credential",
        "external_id",
        "key.pem",
        "jaas",
        "user.info",
        "oauthbearer.config",
    ];
    let key = key.to_lowercase();
    let by_name = PARTS.iter().any(|part| key.contains(part))
        && !key.ends_with("credentials.source")
        || ["token", "api_key", "access_key", "private_key"].iter().any(|end| key.ends_with(end));
    let authorities = value.split("://").skip(1).filter_map(|rest| rest.split('/').next());
    let logins = authorities.filter_map(|authority| authority.rsplit_once('@')?.0.split_once(':'));
    let parameters = value.split(['?', '&', ' ']).filter_map(|part| part.strip_prefix("password="));
    let secrets = by_name.then_some(value).into_iter().chain(logins.map(|(_, password)| password));
    secrets.chain(parameters).any(|secret| !secret.is_empty() && !is_only_a_reference(secret))
}

fn is_only_a_reference(value: &str) -> bool {
    let inside = value
        .strip_prefix("${")
        .and_then(|rest| rest.strip_suffix('}'))
        .filter(|inside| !inside.contains('}'));
    let reference = inside.and_then(|inside| Reference::parse(inside).ok());
    matches!(
        reference,
        Some(Reference::File(..) | Reference::Stored(..) | Reference::Variable(_, None | Some("")))
    )
}

/// The keys of `tree` that hold a literal secret, with their values.
pub(crate) fn literals(tree: &Value) -> Vec<(String, String)> {
    let mut found = Vec::new();
    each_text(&mut tree.clone(), &mut Vec::new(), &mut |path, text| {
        if path.last().is_some_and(|key| is_literal(key, text)) {
            found.push((path.join("."), text.clone()));
        }
    });
    found
}

/// Removes a definition's secrets and expanded `${...}` values from messages. Errors often name a
/// host, a stream or a role that came from a variable.
#[derive(Clone, Default)]
pub(crate) struct Scrubber(BTreeMap<String, String>);

impl Scrubber {
    #[must_use]
    pub(crate) fn with(mut self, tree: &Value, folder: &Path) -> Self {
        self.0.extend(literals(tree).into_iter().map(|(_, secret)| (secret, MASK.into())));
        expand(&mut tree.clone(), &mut |_, reference| {
            let value = look_up(reference, folder)?;
            if !reference.ends_with(&format!(":-{value}")) {
                let placeholder =
                    format!("${{{}}}", reference.split(":-").next().unwrap_or(reference));
                // An error can name a single broker out of a list.
                let forms = value.split(',').map(str::trim).chain([&*value]);
                self.0.extend(forms.map(|form| (form.to_owned(), placeholder.clone())));
            }
            Ok(value)
        });
        self
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub(crate) fn scrub(&self, mut message: &str) -> String {
        let mut scrubbed = String::new();
        while let Some(next) = message.chars().next() {
            let found = self.0.iter().filter(|(secret, _)| {
                secret.len() >= MIN_SECRET_BYTES && message.starts_with(*secret)
            });
            let (taken, put) = found
                .max_by_key(|(secret, _)| secret.len())
                .map_or((next.len_utf8(), &message[..next.len_utf8()]), |(secret, put)| {
                    (secret.len(), put)
                });
            scrubbed += put;
            message = &message[taken..];
        }
        scrubbed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_known_by_its_key_or_its_place_in_a_url() {
        for (key, value) in [
            ("password", "x"),
            ("sasl.password", "${A:-x}"),
            ("token", "x${A}"),
            ("url", "pg://u:p@h/db"),
            ("url", "pg://h/db?user=u&password=p"),
        ] {
            assert!(is_literal(key, value), "{key}");
        }
        for (key, value) in [
            ("password", "${file:a}"),
            ("token_endpoint", "https://h:1/@"),
            ("url", "pg://u:${P}@h"),
            ("key", ".id"),
        ] {
            assert!(!is_literal(key, value), "{key}");
        }
    }
}
