//! Keeps every client of a connection supplied with a current OAUTHBEARER token.
//!
//! librdkafka requests tokens only while it is polled, and an admin client is not polled during a
//! call. So a background task fetches tokens ahead of time, and each client takes the newest token
//! before it does any work.

use std::ffi::{CString, c_char};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rdkafka::ClientContext;
use rdkafka::bindings::rd_kafka_oauthbearer_set_token;
use rdkafka::client::Client;
use rdkafka::types::RDKafkaRespErr;
use shardgate_api::config::Secret;
use shardgate_api::{Error, Result};
use shardgate_oauth::Endpoint;
use tokio::io::AsyncReadExt;
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;
use tracing::{Instrument, debug, warn};

use super::msk::Signer;

pub(super) const MAX_TOKEN_BYTES: usize = 64 << 10;

/// Short enough to report an unresponsive issuer within ten seconds.
const FETCH_TIMEOUT: Duration = Duration::from_secs(8);

/// The lifetime of a token that does not state its expiry.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(600);

/// Tokens are renewed after half of their remaining lifetime, but within these bounds.
const MIN_RENEWAL_DELAY: Duration = Duration::from_secs(1);
const MAX_RENEWAL_DELAY: Duration = Duration::from_secs(3600);
const MAX_DELAY_FROM_FILE: Duration = Duration::from_secs(60);
const MAX_DELAY_AFTER_FAILURE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Token {
    value: CString,
    expires: SystemTime,
}

impl Token {
    /// The token expires at `expires` or at its JWT `exp` claim, whichever is earlier.
    pub(super) fn new(value: &str, expires: Option<SystemTime>) -> Result<Self, String> {
        let value = value.trim_start_matches('\u{feff}').trim();
        let expires = expires.into_iter().chain(claimed_expiry(value)).min();
        let is_legal = (1..=MAX_TOKEN_BYTES).contains(&value.len())
            && value.bytes().all(|byte| byte.is_ascii_graphic());
        let value = CString::new(value).ok().filter(|_| is_legal);
        let token = Self {
            value: value.ok_or("the token is not one word of ASCII, of at most 64KiB")?,
            expires: expires.unwrap_or_else(|| SystemTime::now() + ASSUMED_LIFETIME),
        };
        if token.remaining_lifetime().is_zero() {
            Err("the token has expired".into())
        } else {
            Ok(token)
        }
    }

    fn remaining_lifetime(&self) -> Duration {
        self.expires.duration_since(SystemTime::now()).unwrap_or_default()
    }
}

fn claimed_expiry(jwt: &str) -> Option<SystemTime> {
    let claims = base64_simd::URL_SAFE_NO_PAD.decode_to_vec(jwt.split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<serde_json::Value>(&claims).ok()?["exp"].as_f64()?;
    UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}

/// Where tokens come from.
pub(super) enum Issuer {
    Fixed(Secret),
    File(String),
    Endpoint(Endpoint),
    Msk(Box<Signer>),
}

impl Issuer {
    async fn fetch(&self) -> Result<Token> {
        let fetch = async {
            match self {
                Self::Fixed(token) => Token::new(token.expose(), None),
                Self::File(path) => Token::new(&read(path).await.map_err(|e| e.to_string())?, None),
                Self::Endpoint(endpoint) => {
                    let grant = endpoint.fetch().await.map_err(|failure| failure.cause)?;
                    Token::new(&grant.token, grant.expires)
                }
                Self::Msk(signer) => signer.fetch().await,
            }
        };
        let fetched = timeout(FETCH_TIMEOUT, fetch).await;
        fetched.unwrap_or_else(|_| Err(format!("no response within {FETCH_TIMEOUT:?}"))).map_err(
            |cause| {
                let from = match self {
                    Self::Fixed(_) => "`auth.token`",
                    Self::File(_) => "`auth.token_file`",
                    Self::Endpoint(_) => "`auth.token_endpoint`",
                    Self::Msk(_) => "AWS credentials",
                };
                Error::retry(format!("cannot get a token for Kafka from {from}: {cause}"))
            },
        )
    }
}

async fn read(path: &str) -> std::io::Result<String> {
    let mut text = String::new();
    tokio::fs::File::open(path)
        .await?
        .take(2 * MAX_TOKEN_BYTES as u64)
        .read_to_string(&mut text)
        .await?;
    Ok(text)
}

/// The newest token, and the error if the last renewal failed.
type Current = (Token, Option<Error>);

pub(crate) struct Tokens {
    /// Replaced when its secret is rotated.
    issuer: watch::Sender<Arc<Issuer>>,
    extensions: Arc<[CString]>,
    current: OnceCell<watch::Receiver<Current>>,
}

impl Tokens {
    pub(super) fn new(issuer: Issuer, extensions: Vec<String>) -> Self {
        let extensions = extensions.into_iter().map(|text| CString::new(text).unwrap_or_default());
        Self {
            issuer: watch::Sender::new(Arc::new(issuer)),
            extensions: extensions.collect(),
            current: OnceCell::new(),
        }
    }

    /// Whether there is no token yet, or the last renewal has failed.
    pub(crate) fn is_failing(&self) -> bool {
        self.current.get().is_none_or(|current| current.borrow().1.is_some())
    }

    pub(crate) fn take_issuer_of(&self, newer: &Self) {
        self.issuer.send_replace(Arc::clone(&newer.issuer.borrow()));
    }

    /// Returns a token supply for one client. Fails if no unexpired token is available.
    pub(crate) async fn token_supply(&self) -> Result<TokenSupply> {
        let start = async || {
            let issuer = Arc::clone(&self.issuer.borrow());
            let (sender, current) = watch::channel((issuer.fetch().await?, None));
            tokio::spawn(keep_fresh(self.issuer.subscribe(), sender).in_current_span());
            Ok::<_, Error>(current)
        };
        let mut current = self.current.get_or_try_init(start).await?.clone();
        if let (token, Some(error)) = &*current.borrow()
            && token.remaining_lifetime().is_zero()
        {
            return Err(error.clone());
        }
        current.mark_changed();
        Ok(TokenSupply { current: Mutex::new(current), extensions: Arc::clone(&self.extensions) })
    }
}

/// Renews the token until the connection and all of its clients are dropped.
async fn keep_fresh(issuers: watch::Receiver<Arc<Issuer>>, current: watch::Sender<Current>) {
    loop {
        let (remaining_lifetime, has_failed) = {
            let (token, error) = &*current.borrow();
            (token.remaining_lifetime(), error.is_some())
        };
        let latest = match **issuers.borrow() {
            _ if has_failed => MAX_DELAY_AFTER_FAILURE,
            Issuer::File(_) => MAX_DELAY_FROM_FILE,
            _ => MAX_RENEWAL_DELAY,
        };
        let pause = if remaining_lifetime.is_zero() {
            MAX_DELAY_AFTER_FAILURE / 2
        } else {
            remaining_lifetime / 2
        };
        if timeout(pause.clamp(MIN_RENEWAL_DELAY, latest), current.closed()).await.is_ok() {
            return;
        }
        let issuer = Arc::clone(&issuers.borrow());
        match issuer.fetch().await {
            Ok(token) => {
                current.send_replace((token, None));
            }
            Err(error) => {
                if !has_failed {
                    warn!(%error, "cannot renew the token; retrying");
                }
                current.send_modify(|(_, failure)| *failure = Some(error));
            }
        }
    }
}

pub(crate) struct TokenSupply {
    current: Mutex<watch::Receiver<Current>>,
    extensions: Arc<[CString]>,
}

impl TokenSupply {
    /// Gives `client` the newest token, unless the client already has it. That check is cheap.
    #[allow(unsafe_code)]
    pub(crate) fn apply(&self, client: &Client<impl ClientContext>) {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        // Clone the token to release the channel's lock, so that a hung client cannot block the
        // others.
        let token = match current.borrow_and_update() {
            current if current.has_changed() => current.0.clone(),
            _ => return,
        };
        let millis = token.expires.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let mut extensions: Vec<_> = self.extensions.iter().map(|text| text.as_ptr()).collect();
        let mut reason: [c_char; 256] = [0; 256];
        // SAFETY: the client is alive while it is borrowed. Every pointer is to a NUL-terminated
        // string, or to a buffer of the length given, that outlives the call, and librdkafka copies
        // what it keeps.
        let result = unsafe {
            rd_kafka_oauthbearer_set_token(
                client.native_ptr(),
                token.value.as_ptr(),
                // librdkafka converts this value to microseconds, which must not overflow.
                millis.min(i64::MAX as u128 / 2000) as i64,
                c"shardgate".as_ptr(),
                extensions.as_mut_ptr(),
                extensions.len(),
                reason.as_mut_ptr(),
                reason.len(),
            )
        };
        // Only an expired token is refused, and the renewal task has already logged the cause.
        if result != RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR {
            debug!(?result, "librdkafka refused a token");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn jwt(claims: &str) -> String {
        format!("e30.{}.", base64_simd::URL_SAFE_NO_PAD.encode_to_string(claims))
    }

    #[test]
    fn a_token_expires_at_the_earlier_of_its_claim_and_what_its_issuer_says() {
        let (soon, late) = (Duration::from_secs(4_000_000_000), Duration::from_secs(5_000_000_000));
        let expiry = |claim: Duration, said: Duration| {
            let token = jwt(&format!(r#"{{"exp":{}}}"#, claim.as_secs()));
            Token::new(&token, Some(UNIX_EPOCH + said)).unwrap().expires
        };
        assert_eq!([expiry(soon, late), expiry(late, soon)], [UNIX_EPOCH + soon; 2]);
    }

    #[test]
    fn a_token_is_read_as_files_are_saved_and_an_unusable_one_is_named() {
        assert_eq!(Token::new("\u{feff}opaque\r\n", None).unwrap().value, c"opaque");
        assert!(Token::new(&jwt(r#"{"exp":1e300}"#), None).is_ok());
        for (token, cause) in
            [("", "one word"), ("Bearer x", "one word"), (&jwt(r#"{"exp":1}"#), "has expired")]
        {
            assert!(Token::new(token, None).err().unwrap().contains(cause), "{token}");
        }
    }
}
