//! The `tls` config key: trusted certificates, and the client certificate for mutual TLS.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret, Shorthand};

use super::{Settings, check_readable};

/// `true`, `false`, or the files to use.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Tls(Shorthand<bool, Files>);

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Files {
    /// The certificates to trust, as PEM. Default: the system's.
    ca_file: Option<String>,
    /// The client certificate and its chain, as PEM, for mutual TLS.
    cert_file: Option<String>,
    /// The client certificate's private key, as PEM.
    key_file: Option<String>,
    /// The password of that key, if it is encrypted.
    key_password: Option<Secret>,
}

impl Tls {
    pub(crate) const ON: Self = Self(Shorthand::Short(true));

    /// Turns librdkafka's error about a TLS file into an error that names the config key.
    pub(crate) fn explain_error(cause: &str) -> ConfigError {
        let (key, expected) = match cause.split(' ').next() {
            Some("ssl.ca.location") => {
                ("ca_file", "certificates as PEM in ASCII, here or in SSL_CERT_FILE")
            }
            Some("ssl.certificate.location") => ("cert_file", "a certificate as PEM in ASCII"),
            _ if cause.contains("ssl.key") || cause.contains("Private key") => (
                "key_file",
                "the key of `cert_file` as PEM in ASCII and, if it is encrypted, its `key_password`",
            ),
            _ => return ConfigError::new(cause),
        };
        ConfigError::new(format!("expected {expected}")).under(key)
    }

    /// Validates the files, and returns the librdkafka settings. Returns `None` if TLS is off.
    pub(crate) fn settings(self) -> Result<Option<Settings>, ConfigError> {
        let Files { ca_file, cert_file, key_file, key_password } = match self.0 {
            Shorthand::Short(false) => return Ok(None),
            Shorthand::Short(true) => Files::default(),
            Shorthand::Long(files) => files,
        };
        if cert_file.is_some() != key_file.is_some()
            || (key_password.is_some() && key_file.is_none())
        {
            return Err(ConfigError::new("mutual TLS needs both `cert_file` and `key_file`"));
        }
        // The built-in OpenSSL does not know where this system keeps its certificates.
        let system = std::env::var("SSL_CERT_FILE").ok().filter(|path| !path.is_empty());
        let mut settings = vec![("ssl.ca.location", system.unwrap_or_else(|| "probe".into()))];
        for (key, property, path) in [
            ("ca_file", "ssl.ca.location", ca_file),
            ("cert_file", "ssl.certificate.location", cert_file),
            ("key_file", "ssl.key.location", key_file),
        ] {
            if let Some(path) = path {
                check_readable(key, &path)?;
                settings.push((property, path));
            }
        }
        settings.extend(key_password.map(|secret| ("ssl.key.password", secret.expose().into())));
        Ok(Some(settings))
    }
}
