//! The server's address, and connections on which every call has a deadline.

use std::sync::Arc;
use std::time::Duration;

use postgres_openssl::MakeTlsConnector;
use shardgate_api::config::{ConfigError, Secret, Shorthand};
use shardgate_api::{Context, Error, Result, with_deadline};
use tokio::task::JoinHandle;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config};

use crate::client::errors::{classify, describe};
use crate::client::tls::{self, TlsFiles, Verification};
use crate::client::url::{self, Url};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

/// How long a statement may take, including time spent waiting for a lock.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Server {
    config: Config,
    tls: MakeTlsConnector,
    /// `HOST:PORT`, for messages.
    place: Arc<str>,
}

impl Server {
    pub(crate) fn new(
        url: &str,
        user: Option<String>,
        password: Option<Secret>,
        tls: Option<Shorthand<bool, TlsFiles>>,
        context: &Context,
    ) -> Result<Self, ConfigError> {
        let Url { mut config, mut files, mut verification } =
            url::parse(url.trim(), context).map_err(|error| error.under("url"))?;
        let key = if tls.is_some() { "tls" } else { "url" };
        match (tls, config.get_ssl_mode()) {
            (None, _) => {}
            (Some(Shorthand::Short(false)), SslMode::Prefer | SslMode::Disable) => {
                config.ssl_mode(SslMode::Disable);
            }
            (Some(Shorthand::Short(false)), _) | (_, SslMode::Disable) => {
                return Err(
                    ConfigError::new("contradicts the URL's `sslmode`; remove one").under("tls")
                );
            }
            (Some(tls), _) => {
                if let Shorthand::Long(own) = tls {
                    files.ca_file = own.ca_file.or(files.ca_file);
                    files.cert_file = own.cert_file.or(files.cert_file);
                    files.key_file = own.key_file.or(files.key_file);
                }
                verification = Verification::IssuerAndName;
                config.ssl_mode(SslMode::Require);
            }
        }
        if let Some(user) = user {
            config.user(user);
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
        let tls = tls::connector(files, verification).map_err(|error| error.under(key))?;
        Ok(Self { config, place, tls })
    }

    /// Describes the database for messages.
    pub(crate) fn database(&self) -> String {
        let name = self.config.get_dbname().or(self.config.get_user()).unwrap_or_default();
        format!("the database {name} at {}", self.place)
    }

    pub(crate) async fn connect(&self) -> Result<Connection> {
        let failed = |cause: String| {
            Error::retry(format!("cannot connect to PostgreSQL at {}: {cause}", self.place))
        };
        let connected =
            with_deadline(CONNECT_DEADLINE, self.config.connect(self.tls.clone())).await;
        let connected = connected.ok_or_else(|| failed("the server does not respond".into()))?;
        let (client, socket) =
            connected.map_err(|error| failed(describe(&error)).with_source(error))?;
        Ok(Connection {
            client,
            socket: tokio::spawn(async { drop(socket.await) }),
            place: Arc::clone(&self.place),
        })
    }
}

/// A connection to the server. Dropping it closes the socket immediately, which aborts any open
/// transaction.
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

pub(crate) type PgResult<T> = Result<T, tokio_postgres::Error>;

impl Connection {
    /// Waits for `call` under the deadline. `action` describes the call in error messages.
    pub(crate) async fn run<T>(
        &self,
        action: &str,
        call: impl Future<Output = PgResult<T>>,
    ) -> Result<T> {
        self.attempt(action, call).await?.map_err(|error| self.failed(action, error))
    }

    /// Like [`run`](Self::run), but returns the server's error unclassified. The outer error is a
    /// timeout.
    pub(crate) async fn attempt<T>(
        &self,
        action: &str,
        call: impl Future<Output = T>,
    ) -> Result<T> {
        with_deadline(DEADLINE, call).await.ok_or_else(|| {
            self.socket.abort();
            let cause = format!("no response for {DEADLINE:?}. Another session may hold a lock");
            Error::retry(format!("cannot {action} at {}: {cause}", self.place))
        })
    }

    pub(crate) fn failed(&self, action: &str, error: tokio_postgres::Error) -> Error {
        classify(&error)
            .with_source(error)
            .context(format_args!("cannot {action} at {}", self.place))
    }
}
