//! TLS to the server.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use tokio_postgres_rustls::MakeRustlsConnect;

/// PEM files.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TlsFiles {
    /// The certificates to trust. Default: the system's.
    ca_file: Option<String>,
    /// The client's certificate.
    cert_file: Option<String>,
    /// Its private key, not encrypted.
    key_file: Option<String>,
}

/// Without `files`, the server's certificate is not checked, as with libpq's `prefer` and `require`.
pub(crate) fn connector(files: Option<TlsFiles>) -> Result<MakeRustlsConnect, ConfigError> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let any_server = Arc::new(AnyServer(provider.signature_verification_algorithms));
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(ConfigError::new)?;
    let Some(TlsFiles { ca_file, cert_file, key_file }) = files else {
        let builder = builder.dangerous().with_custom_certificate_verifier(any_server);
        return Ok(MakeRustlsConnect::new(builder.with_no_client_auth()));
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &ca_file {
        Some(file) => certificates(file).map_err(|error| error.under("ca_file"))?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder = builder.with_root_certificates(roots);
    let config = match (cert_file, key_file) {
        (None, None) => builder.with_no_client_auth(),
        (Some(cert_file), Some(key_file)) => {
            let chain = certificates(&cert_file).map_err(|error| error.under("cert_file"))?;
            let unusable = |cause: String| {
                ConfigError::new(format!("is no key of this certificate in PEM: {cause}"))
                    .under("key_file")
            };
            let key =
                PrivateKeyDer::from_pem_file(key_file).map_err(|error| unusable(cause(error)))?;
            builder
                .with_client_auth_cert(chain, key)
                .map_err(|error| unusable(error.to_string()))?
        }
        _ => return Err(ConfigError::new("`cert_file` and `key_file` go together; add the other")),
    };
    Ok(MakeRustlsConnect::new(config))
}

fn certificates(file: &str) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(all) if all.is_empty() => Err(ConfigError::new("holds no certificate in PEM")),
        read => read.map_err(|error| ConfigError::new(format!("cannot be read: {}", cause(error)))),
    }
}

/// The parser's own messages can quote the file.
fn cause(error: rustls::pki_types::pem::Error) -> String {
    match error {
        rustls::pki_types::pem::Error::Io(error) => error.to_string(),
        _ => "it is damaged, encrypted or of another kind".into(),
    }
}

#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

type Checked<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Checked<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
