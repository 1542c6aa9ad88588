//! TLS for the API. The certificate is read again while the worker runs, so a renewal needs no restart.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use crate::cluster::lock;
use crate::config::{WorkerFile, text};

const RELOAD_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Certificate {
    /// The certificate's file and the key's.
    files: [PathBuf; 2],
    loaded: Mutex<(Instant, Arc<CertifiedKey>)>,
}

/// `None` if the worker file has no `api.tls`.
pub(crate) fn acceptor(worker: &WorkerFile) -> Result<Option<TlsAcceptor>, String> {
    let Some(tls) = &worker.api.tls else { return Ok(None) };
    let files = [&tls.cert_file, &tls.key_file].map(|file| worker.folder().join(file));
    let certificate = Certificate { loaded: Mutex::new((Instant::now(), load(&files)?)), files };
    let config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(certificate));
    Ok(Some(Arc::new(config).into()))
}

/// An error shows no path, because the key itself may have been written in its place.
fn load([cert_file, key_file]: &[PathBuf; 2]) -> Result<Arc<CertifiedKey>, String> {
    let read = |key, file: &PathBuf| {
        text::read_up_to(file, 1).map_err(|cause| format!("the file `api.tls.{key}` {cause}"))
    };
    let chain = read("cert_file", cert_file)?;
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain = chain.ok_or("the file `api.tls.cert_file` holds no PEM certificate")?;
    let key = PrivateKeyDer::from_pem_slice(read("key_file", key_file)?.as_bytes())
        .map_err(|_| "the file `api.tls.key_file` holds no unencrypted PEM key")?;
    CertifiedKey::from_der(chain, key, &default_provider()).map(Arc::new).map_err(|error| {
        format!("`api.tls.key_file` cannot be used with `api.tls.cert_file`: {error}")
    })
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (read_at, current) = &mut *lock(&self.loaded);
        if read_at.elapsed() > RELOAD_AFTER {
            *read_at = Instant::now();
            match load(&self.files) {
                Ok(newer) => *current = newer,
                Err(error) => {
                    warn!(error, "cannot read the API's certificate again; keeping the old one")
                }
            }
        }
        Some(Arc::clone(current))
    }
}
