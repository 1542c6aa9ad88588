//! The `tls` config key.

use reqwest::{Certificate, Identity};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Context;
use shardgate_api::config::ConfigError;

const MAX_FILE_MEBIBYTES: usize = 4;

/// The certificates for an `https` URL.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The certificates to trust, as PEM. Default: the system's.
    ca_file: Option<String>,
    /// The client certificate and its chain, as PEM, for mutual TLS.
    cert_file: Option<String>,
    /// The client certificate's private key, as unencrypted PEM.
    key_file: Option<String>,
}

pub(crate) struct Certificates {
    /// `None` stands for the system's.
    pub roots: Option<Vec<Certificate>>,
    pub identity: Option<Identity>,
}

impl Tls {
    pub(crate) fn is_set(&self) -> bool {
        self.ca_file.is_some() || self.cert_file.is_some()
    }

    pub(crate) fn read(self, context: &Context) -> Result<Certificates, ConfigError> {
        let read = |key: &str, file: &str| {
            context.read_text(file, MAX_FILE_MEBIBYTES).map_err(|error| error.under(key))
        };
        let roots = self.ca_file.map(|file| {
            let all = Certificate::from_pem_bundle(read("ca_file", &file)?.as_bytes());
            let all = all.ok().filter(|all| !all.is_empty());
            all.ok_or_else(|| ConfigError::new("holds no certificate in PEM").under("ca_file"))
        });
        let identity = match (self.cert_file, self.key_file) {
            (None, None) => None,
            (Some(cert), Some(key)) => {
                let both = [read("cert_file", &cert)?, read("key_file", &key)?].join("\n");
                Some(Identity::from_pem(both.as_bytes()).map_err(|_| {
                    ConfigError::new("expected a certificate and its key as PEM, not encrypted")
                        .under("key_file")
                })?)
            }
            _ => return Err(ConfigError::new("mutual TLS needs both `cert_file` and `key_file`")),
        };
        Ok(Certificates { roots: roots.transpose()?, identity })
    }
}
