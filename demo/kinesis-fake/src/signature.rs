//! Verifies Signature Version 4. This module shares no code with the SDK's signer, so that the same
//! bug cannot be on both sides and go unnoticed.

use hmac::{Hmac, KeyInit, Mac};
use hyper::http::request::Parts;
use jiff::{SignedDuration, Timestamp};
use sha2::{Digest, Sha256};

use crate::wire::{Exception, header, refuse};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";

/// How far a signature's time may be from the server's.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

/// The parts of a request's `Authorization` header.
pub(crate) struct Signature<'a> {
    pub access_key: &'a str,
    /// `DATE/REGION/SERVICE/aws4_request`.
    scope: &'a str,
    signed_headers: &'a str,
    value: &'a str,
}

impl<'a> Signature<'a> {
    pub(crate) fn parse(head: &'a Parts) -> Option<Self> {
        let fields = header(head, "authorization").strip_prefix(ALGORITHM)?;
        let field = |name| fields.split(',').find_map(|field| field.trim().strip_prefix(name));
        let (access_key, scope) = field("Credential=")?.split_once('/')?;
        let (signed_headers, value) = (field("SignedHeaders=")?, field("Signature=")?);
        Some(Self { access_key, scope, signed_headers, value })
    }

    /// Checks that the request was signed recently, with `secret`, and for `service`.
    pub(crate) fn verify(
        &self,
        head: &Parts,
        body: &[u8],
        service: &str,
        secret: &str,
        now: Timestamp,
    ) -> Result<(), Exception> {
        let invalid = |message| refuse("InvalidSignatureException", message);
        let time = header(head, "x-amz-date");
        let signed_at = Timestamp::strptime("%Y%m%dT%H%M%SZ%z", format!("{time}+0000"));
        if !signed_at.is_ok_and(|at| at.duration_since(now).abs() <= MAX_CLOCK_SKEW) {
            return invalid("Signature expired, or not yet current");
        }
        let scope: Vec<_> = self.scope.split('/').collect();
        if !matches!(scope[..], [date, _, named, "aws4_request"] if Some(date) == time.get(..8) && named == service)
        {
            return invalid("The credential is not scoped to this date and service");
        }
        let is_signed = |name: &str| self.signed_headers.split(';').any(|signed| signed == name);
        if !is_signed("host") || !is_signed("x-amz-date") {
            return invalid("The headers Host and X-Amz-Date must be signed");
        }

        let request_hash = hex(&Sha256::digest(self.canonical_request(head, body)));
        let text = format!("{ALGORITHM}\n{time}\n{}\n{request_hash}", self.scope);
        let key =
            scope.iter().fold(format!("AWS4{secret}").into_bytes(), |key, part| mac(&key, part));
        if hex(&mac(&key, &text)) != self.value {
            return invalid("The signature does not match the request and the secret access key");
        }
        Ok(())
    }

    fn canonical_request(&self, head: &Parts, body: &[u8]) -> String {
        let mut query: Vec<_> = head.uri.query().unwrap_or_default().split('&').collect();
        query.sort_unstable();
        let line = |name| format!("{name}:{}\n", canonical_value(head, name));
        let headers: String = self.signed_headers.split(';').map(line).collect();
        [
            head.method.as_str(),
            // The path is already URL-encoded once. The signature covers the path encoded twice.
            &head.uri.path().replace('%', "%25"),
            &query.join("&"),
            &headers,
            self.signed_headers,
            &hex(&Sha256::digest(body)),
        ]
        .join("\n")
    }
}

fn canonical_value(head: &Parts, name: &str) -> String {
    // HTTP/2 carries the host in the request's URI.
    if let ("host", Some(authority)) = (name, head.uri.authority()) {
        return authority.to_string();
    }
    let values = head.headers.get_all(name).iter().map(|value| {
        value.to_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
    });
    values.collect::<Vec<_>>().join(",")
}

fn mac(key: &[u8], text: &str) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update(text).finalize().into_bytes().to_vec()
}

fn hex(bytes: &[u8]) -> String {
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.map(|nibble| char::from(b"0123456789abcdef"[usize::from(nibble)])).collect()
}
