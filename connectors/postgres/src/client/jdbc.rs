//! Translates a URL of PostgreSQL's JDBC driver to libpq's form.

use shardgate_api::config::ConfigError;

/// The driver's parameters that have a counterpart in libpq.
const RENAMED: [(&str, &str); 9] = [
    ("user", "user"),
    ("password", "password"),
    ("sslmode", "sslmode"),
    ("sslrootcert", "sslrootcert"),
    ("sslcert", "sslcert"),
    ("sslkey", "sslkey"),
    ("options", "options"),
    ("ApplicationName", "application_name"),
    ("connectTimeout", "connect_timeout"),
];

/// These tune only the driver.
const IGNORED: [&str; 7] = [
    "loginTimeout",
    "prepareThreshold",
    "preparedStatementCacheQueries",
    "reWriteBatchedInserts",
    "socketTimeout",
    "stringtype",
    "tcpKeepAlive",
];

/// `rest` follows `jdbc:postgresql://`.
pub(super) fn to_libpq(rest: &str) -> Result<String, ConfigError> {
    let (base, query) = rest.split_once('?').unwrap_or((rest, ""));
    let mut parameters = Vec::new();
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        // In this kind of URL, `+` stands for a space.
        let parameter = parameter.replace('+', "%20");
        let (name, value) = parameter.split_once('=').unwrap_or((&parameter, "true"));
        match (name, value, RENAMED.iter().find(|(own, _)| *own == name)) {
            (.., Some((_, name))) => parameters.push(format!("{name}={value}")),
            ("ssl", "true", _) if !query.contains("sslmode=") => {
                parameters.push("sslmode=verify-full".into())
            }
            ("ssl", ..) => {}
            ("currentSchema", ..) if !query.contains("options=") => {
                parameters.push(format!("options=-csearch_path%3D{value}"));
            }
            ("targetServerType", "primary" | "master", _) => {
                parameters.push("target_session_attrs=read-write".into())
            }
            _ if IGNORED.contains(&name) => {}
            // The name is not quoted, because it may be a part of a password.
            _ => {
                let known = RENAMED.map(|(name, _)| name).join(", ");
                return Err(ConfigError::new(format!(
                    "has a JDBC parameter that is not supported. These are: ssl, currentSchema, targetServerType, {known}"
                )));
            }
        }
    }
    Ok(format!("postgres://{base}?{}", parameters.join("&")))
}
