//! The server's address, and a connection to it whose calls have a deadline.

use std::sync::Arc;
use std::time::Duration;

use shardgate_api::config::{ConfigError, Secret, Shorthand};
use shardgate_api::{Error, Result, with_deadline};
use tokio::task::JoinHandle;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::errors::{classify, describe};
use crate::tls::{self, TlsFiles};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

/// How long a statement may take, also while it waits for a lock.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Server {
    config: Config,
    tls: MakeRustlsConnect,
    /// For messages.
    place: Arc<str>,
}

impl Server {
    pub(crate) fn new(
        url: &str,
        password: Option<Secret>,
        tls: Option<Shorthand<bool, TlsFiles>>,
    ) -> Result<Self, ConfigError> {
        let (mut config, verifies) =
            parse(url.trim()).map_err(|message| ConfigError::new(message).under("url"))?;
        let files = match (tls, config.get_ssl_mode()) {
            (None, _) => verifies.then(TlsFiles::default),
            (Some(Shorthand::Short(false)), SslMode::Prefer | SslMode::Disable) => {
                config.ssl_mode(SslMode::Disable);
                None
            }
            (Some(Shorthand::Short(false)), _) | (_, SslMode::Disable) => {
                return Err(
                    ConfigError::new("contradicts the URL's `sslmode`; remove one").under("tls")
                );
            }
            (Some(Shorthand::Short(true)), _) => Some(TlsFiles::default()),
            (Some(Shorthand::Long(files)), _) => Some(files),
        };
        if files.is_some() {
            config.ssl_mode(SslMode::Require);
        }
        if let Some(password) = password {
            config.password(password.expose());
        }
        if config.get_application_name().is_none() {
            config.application_name("shardgate");
        }
        config.keepalives_idle(config.get_keepalives_idle().min(DEADLINE));
        let host = match config.get_hosts().first() {
            Some(Host::Tcp(host)) => host.clone(),
            Some(Host::Unix(folder)) => folder.display().to_string(),
            None => return Err(ConfigError::new("names no host").under("url")),
        };
        let place = format!("{host}:{}", config.get_ports().first().unwrap_or(&5432)).into();
        Ok(Self { config, place, tls: tls::connector(files).map_err(|error| error.under("tls"))? })
    }

    pub(crate) async fn connect(&self) -> Result<Connection> {
        let failed = |cause: String| {
            Error::retry(format!("cannot connect to PostgreSQL at {}: {cause}", self.place))
        };
        let connected =
            with_deadline(CONNECT_DEADLINE, self.config.connect(self.tls.clone())).await;
        let connected = connected.ok_or_else(|| failed("it does not answer".into()))?;
        let (client, socket) = connected.map_err(|error| failed(describe(&error)))?;
        Ok(Connection {
            client,
            socket: tokio::spawn(async { drop(socket.await) }),
            place: Arc::clone(&self.place),
        })
    }
}

/// Also returns whether the server's certificate is to be checked. No message quotes the URL.
fn parse(url: &str) -> Result<(Config, bool), &'static str> {
    const EXPECTED: &str = "expected `postgres://USER@HOST:PORT/DATABASE`, with libpq's parameters if any. \
                            A password with `@`, `/`, `?` or `%` belongs in `password`";
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let rest =
        base.strip_prefix("postgres://").or(base.strip_prefix("postgresql://")).ok_or(EXPECTED)?;
    // Otherwise a part of such a password would pass for the host, and be shown as that.
    if rest.matches('@').count() > 1
        || rest.split_once('@').is_some_and(|(login, _)| login.contains('/'))
    {
        return Err(EXPECTED);
    }
    let (mut verifies, mut parameters) = (false, Vec::new());
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        parameters.push(match parameter.split_once('=').ok_or(EXPECTED)? {
            ("sslmode", "verify-ca" | "verify-full") => {
                verifies = true;
                "sslmode=require"
            }
            ("sslmode", "allow") => "sslmode=prefer",
            ("sslrootcert" | "sslcert" | "sslkey", _) => {
                return Err("names a file; use `tls` with `ca_file`, `cert_file` and `key_file`");
            }
            _ => parameter,
        });
    }
    let url = if parameters.is_empty() {
        base.to_owned()
    } else {
        format!("{base}?{}", parameters.join("&").replace('@', "%40"))
    };
    Ok((url.parse().map_err(|_| EXPECTED)?, verifies))
}

/// Dropping it closes its socket at once, which aborts its transaction.
pub(crate) struct Connection {
    pub client: Client,
    socket: JoinHandle<()>,
    place: Arc<str>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.socket.abort();
    }
}

pub(crate) type Answer<T> = Result<T, tokio_postgres::Error>;

impl Connection {
    /// Waits for `call`, which does `action`.
    pub(crate) async fn run<T>(
        &self,
        action: &str,
        call: impl Future<Output = Answer<T>>,
    ) -> Result<T> {
        self.attempt(action, call).await?.map_err(|error| self.failed(action, &error))
    }

    /// The same, leaving the server's errors to the caller.
    pub(crate) async fn attempt<T>(
        &self,
        action: &str,
        call: impl Future<Output = T>,
    ) -> Result<T> {
        with_deadline(DEADLINE, call).await.ok_or_else(|| {
            self.socket.abort();
            let cause = format!("no answer for {DEADLINE:?}. Another session may hold a lock");
            Error::retry(format!("cannot {action} at {}: {cause}", self.place))
        })
    }

    pub(crate) fn failed(&self, action: &str, error: &tokio_postgres::Error) -> Error {
        classify(error).context(format_args!("cannot {action} at {}", self.place))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_that_breaks_the_url_is_never_taken_for_a_host() {
        for url in [
            "postgres://u:se@cret@h/db",
            "postgres://u:1/cret@h/db",
            "postgres://u:1?cret@h/db",
            "jdbc:postgresql://h/db",
        ] {
            assert!(parse(url).is_err(), "{url}");
        }
        let (config, verifies) =
            parse("postgresql://u:p%40@h:1/db?sslmode=verify-full&application_name=a@b").unwrap();
        assert!(
            verifies
                && config.get_password() == Some(b"p@")
                && config.get_application_name() == Some("a@b")
        );
    }
}
