//! TLS to the server. It uses OpenSSL, as libpq does, so that both accept the same certificates.

use openssl::error::ErrorStack;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{SslConnector, SslConnectorBuilder, SslMethod, SslVerifyMode};
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::{X509, X509StoreContextRef};
use postgres_openssl::MakeTlsConnector;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;

/// OpenSSL's `X509_V_ERR_HOSTNAME_MISMATCH` and `X509_V_ERR_IP_ADDRESS_MISMATCH`.
const NAME_MISMATCHES: [i32; 2] = [62, 64];

/// Certificates and keys, as PEM files.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TlsFiles {
    /// The certificates to trust. Default: the system's.
    pub ca_file: Option<String>,
    /// The client's certificate.
    pub cert_file: Option<String>,
    /// The client certificate's private key, not encrypted.
    pub key_file: Option<String>,
}

/// Which properties of the server's certificate are verified.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verification {
    /// As with libpq's `prefer` and `require`.
    None,
    Issuer,
    IssuerAndName,
}

pub(crate) fn connector(
    files: TlsFiles,
    verification: Verification,
) -> Result<MakeTlsConnector, ConfigError> {
    let TlsFiles { ca_file, cert_file, key_file } = files;
    let mut builder = SslConnector::builder(SslMethod::tls_client()).map_err(ConfigError::new)?;
    // Servers from version 17 require ALPN with `sslnegotiation=direct`.
    postgres_openssl::set_postgresql_alpn(&mut builder).map_err(ConfigError::new)?;
    if verification == Verification::None {
        builder.set_verify(SslVerifyMode::NONE);
    } else {
        let trusted = match &ca_file {
            Some(file) => certificates(file).map_err(|error| error.under("ca_file"))?,
            None => system_certificates(),
        };
        trust(&mut builder, trusted).map_err(ConfigError::new)?;
    }
    match (cert_file, key_file) {
        (None, None) => {}
        (Some(cert_file), Some(key_file)) => {
            let chain = certificates(&cert_file).map_err(|error| error.under("cert_file"))?;
            let key = read(&key_file).map_err(|error| error.under("key_file"))?;
            identify(&mut builder, chain, &key).map_err(|_| {
                ConfigError::new("is not this certificate's key in PEM format, or is encrypted")
                    .under("key_file")
            })?;
        }
        _ => return Err(ConfigError::new("`cert_file` and `key_file` go together; add the other")),
    }
    let mut connector = MakeTlsConnector::new(builder.build());
    connector.set_callback(move |connection, host| {
        connection.set_verify_hostname(verification == Verification::IssuerAndName);
        if verification == Verification::IssuerAndName {
            let host = host.to_owned();
            connection.set_verify_callback(SslVerifyMode::PEER, move |is_valid, state| {
                is_valid
                    || NAME_MISMATCHES.contains(&state.error().as_raw())
                        && has_common_name(state, &host)
            });
        }
        Ok(())
    });
    Ok(connector)
}

/// As in libpq, the host may match the common name only if the certificate has no alternative names
/// of the host's kind (DNS or IP).
fn has_common_name(state: &X509StoreContextRef, host: &str) -> bool {
    let is_address = host.parse::<std::net::IpAddr>().is_ok();
    state.current_cert().is_some_and(|certificate| {
        let lists_its_kind = certificate.subject_alt_names().iter().flatten().any(|name| {
            if is_address { name.ipaddress().is_some() } else { name.dnsname().is_some() }
        });
        let mut names = certificate.subject_name().entries_by_nid(Nid::COMMONNAME);
        !lists_its_kind
            && names
                .next()
                .is_some_and(|name| name.data().as_slice().eq_ignore_ascii_case(host.as_bytes()))
    })
}

fn trust(builder: &mut SslConnectorBuilder, certificates: Vec<X509>) -> Result<(), ErrorStack> {
    let mut store = X509StoreBuilder::new()?;
    certificates.into_iter().try_for_each(|certificate| store.add_cert(certificate))?;
    // Allow the trusted certificate to be an intermediate one, or the server's own.
    store.set_flags(openssl::x509::verify::X509VerifyFlags::PARTIAL_CHAIN)?;
    builder.set_cert_store(store.build());
    Ok(())
}

fn identify(
    builder: &mut SslConnectorBuilder,
    chain: Vec<X509>,
    key: &[u8],
) -> Result<(), ErrorStack> {
    let mut chain = chain.into_iter();
    chain.next().iter().try_for_each(|own| builder.set_certificate(own))?;
    chain.try_for_each(|issuer| builder.add_extra_chain_cert(issuer))?;
    // Without a passphrase, OpenSSL would ask for one on the terminal.
    builder.set_private_key(&*PKey::private_key_from_pem_passphrase(key, b"")?)?;
    builder.check_private_key()
}

fn system_certificates() -> Vec<X509> {
    let found = rustls_native_certs::load_native_certs().certs;
    found.iter().filter_map(|certificate| X509::from_der(certificate).ok()).collect()
}

fn read(file: &str) -> Result<Vec<u8>, ConfigError> {
    std::fs::read(file).map_err(|error| ConfigError::new(format!("cannot be read: {error}")))
}

fn certificates(file: &str) -> Result<Vec<X509>, ConfigError> {
    let found = X509::stack_from_pem(&read(file)?).ok().filter(|all| !all.is_empty());
    found.ok_or_else(|| ConfigError::new("holds no certificate in PEM"))
}
