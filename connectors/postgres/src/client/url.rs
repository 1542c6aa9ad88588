//! Parses a connection URL as libpq does. No message quotes the URL, because it can contain a
//! password.

use shardgate_api::Context;
use shardgate_api::config::ConfigError;
use tokio_postgres::Config;

use crate::client::tls::{TlsFiles, Verification};

const EXPECTED: &str = "expected `postgres://USER@HOST:PORT/DATABASE`, with libpq's parameters if any. \
                        A password with `@`, `/`, `?` or `%` belongs in `password`";

/// libpq parameters that are ignored, because they affect neither the data nor its protection in
/// transit.
const IGNORED: [&str; 7] = [
    "client_encoding",
    "fallback_application_name",
    "gssdelegation",
    "gsslib",
    "krbsrvname",
    "sslcompression",
    "sslsni",
];

/// libpq parameters that this sink does not support.
const UNSUPPORTED: [&str; 10] = [
    "passfile",
    "replication",
    "require_auth",
    "requirepeer",
    "service",
    "ssl_max_protocol_version",
    "sslcertmode",
    "sslcrl",
    "sslcrldir",
    "sslpassword",
];

pub(crate) struct Url {
    pub config: Config,
    pub files: TlsFiles,
    /// The verification that `sslmode` and `sslrootcert` ask for.
    pub verification: Verification,
}

pub(crate) fn parse(url: &str, context: &Context) -> Result<Url, ConfigError> {
    if let Some(jdbc) = url.strip_prefix("jdbc:postgresql://") {
        return parse(&super::jdbc::to_libpq(jdbc)?, context);
    }
    let expected = || ConfigError::new(EXPECTED);
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let rest = base.strip_prefix("postgres://").or(base.strip_prefix("postgresql://"));
    let rest = rest.ok_or_else(expected)?;
    // Otherwise, part of an unescaped password would be taken for the host, and appear in messages.
    if rest.matches('@').count() > 1
        || rest.split_once('@').is_some_and(|(login, _)| login.contains('/'))
    {
        return Err(expected());
    }
    let (mut files, mut verification) = (TlsFiles::default(), Verification::None);
    let (mut parameters, mut is_required, mut trusts_system) = (Vec::new(), false, false);
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let file = || {
            // In this kind of URL, `+` stands for itself.
            let encoded = parameter.replace('+', "%2B");
            let path = form_urlencoded::parse(encoded.as_bytes()).next().unwrap_or_default().1;
            Ok(Some(context.file(&path)?.to_string_lossy().into_owned()))
        };
        match parameter.split_once('=').ok_or_else(expected)? {
            ("sslmode", "verify-ca") => verification = Verification::Issuer,
            ("sslmode", "verify-full") => verification = Verification::IssuerAndName,
            ("sslmode", "require") => is_required = true,
            ("sslmode", "allow") | ("gssencmode", "disable" | "prefer") => {}
            ("sslrootcert", "system") => trusts_system = true,
            ("sslrootcert", _) => files.ca_file = file()?,
            ("sslcert", _) => files.cert_file = file()?,
            ("sslkey", _) => files.key_file = file()?,
            ("ssl_min_protocol_version", "TLSv1" | "TLSv1.1" | "TLSv1.2") => {}
            ("target_session_attrs", "primary") => {
                parameters.push("target_session_attrs=read-write".into())
            }
            ("keepalives_count", count) => parameters.push(format!("keepalives_retries={count}")),
            // libpq uses milliseconds, and the client library uses seconds.
            ("tcp_user_timeout", millis) => {
                let millis: u64 = millis.parse().map_err(|_| expected())?;
                parameters.push(format!("tcp_user_timeout={}", millis.div_ceil(1000)));
            }
            (name, _) if IGNORED.contains(&name) => {}
            (name, _)
                if UNSUPPORTED.contains(&name)
                    || ["gssencmode", "ssl_min_protocol_version"].contains(&name) =>
            {
                return Err(ConfigError::new(format!(
                    "this value of the parameter `{name}` is not supported; remove it"
                )));
            }
            _ => parameters.push(parameter.replace('@', "%40")),
        }
    }
    // Anybody can get a certificate that the system trusts, so the host name must then be verified
    // too.
    if trusts_system || verification == Verification::Issuer && files.ca_file.is_none() {
        verification = Verification::IssuerAndName;
    } else if is_required && files.ca_file.is_some() && verification == Verification::None {
        verification = Verification::Issuer;
    }
    if is_required || verification != Verification::None {
        parameters.push("sslmode=require".into());
    }
    let url = if parameters.is_empty() {
        base.to_owned()
    } else {
        format!("{base}?{}", parameters.join("&"))
    };
    Ok(Url { config: url.parse().map_err(|_| expected())?, files, verification })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_that_breaks_the_url_is_never_taken_for_a_host() {
        let context = Context::new("c", "p");
        for url in [
            "postgres://u:se@cret@h/db",
            "postgres://u:1/cret@h/db",
            "postgres://u:1?cret@h/db",
            "jdbc:mysql://h/db",
        ] {
            assert!(parse(url, &context).is_err(), "{url}");
        }
        let url = "postgresql://u:p%40@h:1/db?sslmode=verify-full&application_name=a@b";
        let Url { config, verification, .. } = parse(url, &context).unwrap();
        assert_eq!(verification, Verification::IssuerAndName);
        assert_eq!(
            (config.get_password(), config.get_application_name()),
            (Some(&b"p@"[..]), Some("a@b"))
        );
    }

    #[test]
    fn a_pipeline_from_the_api_names_no_other_file_through_its_url() {
        let mut context = Context::new("c", "p");
        context.allowed_folders = Some(Vec::new());
        let error = parse("postgres://h/db?sslkey=%2Fetc%2Fkey", &context).err().unwrap();
        assert!(error.to_string().contains("api.allowed_files"), "{error}");
    }
}
