//! Chooses a record's URL and headers. A record's text stays within its placeholder. No I/O.

use std::collections::BTreeMap;

use shardgate_api::Record;
use shardgate_api::config::{ConfigError, RecordTemplate};
use shardgate_http::{HeaderMap, HeaderName, HeaderValue, Url, escape_for_url, host_of, parse_url};

use crate::config::Format;

/// The limit for a URL and the headers that depend on the record, together.
const MAX_BYTES: usize = 8 << 10;

/// These describe the message or the connection, which is the client's job.
const RESERVED_HEADERS: [&str; 6] =
    ["host", "content-length", "content-encoding", "transfer-encoding", "connection", "upgrade"];

pub(crate) struct Target {
    url: RecordTemplate,
    /// The URL with some text in place of each placeholder.
    pub example: Url,
    pub host: String,
    fixed_headers: HeaderMap,
    headers: Vec<(HeaderName, RecordTemplate)>,
}

impl Target {
    pub(crate) fn new(
        url: &str,
        headers: &BTreeMap<String, String>,
        format: Format,
    ) -> Result<Self, ConfigError> {
        let (url, example) = parse_template(url.trim()).map_err(|error| error.under("url"))?;
        let media_type = match format {
            Format::Jsonl => "application/x-ndjson",
            Format::JsonArray | Format::Raw => "application/json",
        };
        let (mut fixed_headers, mut templates) = (HeaderMap::new(), Vec::new());
        fixed_headers.insert("content-type", HeaderValue::from_static(media_type));
        for (key, value) in headers {
            let wrong = |error: ConfigError| error.under(key).under("headers");
            let name = HeaderName::try_from(key.trim())
                .ok()
                .filter(|name| !RESERVED_HEADERS.contains(&name.as_str()));
            let name =
                name.ok_or_else(|| wrong(ConfigError::new("is no header that a config can set")))?;
            let template =
                RecordTemplate::new(value.trim()).map_err(|error| wrong(error.without_quotes()))?;
            let value = header_value(&template.example("a"))
                .ok_or_else(|| wrong(ConfigError::new("has a control character")))?;
            match template.as_fixed() {
                Some(_) => {
                    fixed_headers.insert(name, value);
                }
                None => templates.push((name, template)),
            }
        }
        Ok(Self { url, host: host_of(&example), example, fixed_headers, headers: templates })
    }

    /// The record's URL and header values, one in each line. It is empty if none depends on the record.
    /// The error is the reason to reject the record.
    pub(crate) fn destination(&self, record: &Record) -> Result<String, String> {
        let mut lines = String::new();
        if self.depends_on_record() {
            lines = self
                .url
                .render(record, escape_for_url)
                .map_err(|why| format!("it has no URL: {why}"))?;
            let depth = |url: &Url| url.path_segments().map(Iterator::count);
            if !Url::parse(&lines).is_ok_and(|url| {
                url.origin() == self.example.origin() && depth(&url) == depth(&self.example)
            }) {
                return Err("it has no URL: its text would lead to another path".into());
            }
        }
        for (name, template) in &self.headers {
            let value = template
                .render(record, |text| (!text.contains(char::is_control)).then(|| text.into()));
            lines
                .extend(["\n", &value.map_err(|why| format!("it has no header `{name}`: {why}"))?]);
        }
        if lines.len() > MAX_BYTES {
            return Err(format!("its URL and headers would have more than {MAX_BYTES} bytes"));
        }
        Ok(lines)
    }

    pub(crate) fn depends_on_record(&self) -> bool {
        self.url.as_fixed().is_none()
    }

    /// Reads what [`destination`](Self::destination) has returned.
    pub(crate) fn resolve(&self, destination: &str) -> (Url, HeaderMap) {
        let (mut lines, mut headers) = (destination.split('\n'), self.fixed_headers.clone());
        let url = lines
            .next()
            .and_then(|url| Url::parse(url).ok())
            .unwrap_or_else(|| self.example.clone());
        for ((name, _), value) in self.headers.iter().zip(lines.filter_map(header_value)) {
            headers.insert(name, value);
        }
        (url, headers)
    }
}

fn header_value(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(text.as_bytes()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn parse_template(text: &str) -> Result<(RecordTemplate, Url), ConfigError> {
    let template = RecordTemplate::new(text)?;
    let before_placeholder =
        text.split_once('{').map(|(before, _)| before.split_once("://").unwrap_or_default().1);
    if before_placeholder.is_some_and(|rest| !rest.trim_start_matches('/').contains(['/', '?'])) {
        return Err(ConfigError::new(
            "only the path and the query can have a placeholder, not the host",
        ));
    }
    if text.contains(|each: char| each.is_control() || each == '#') {
        return Err(ConfigError::new("cannot have `#` or a control character"));
    }
    let example = parse_url(&template.example("a"))?;
    Ok((template, example))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(url: &str, key: &'static str) -> Result<String, String> {
        let headers = [("X-Key".to_owned(), "is {key}".to_owned())].into();
        let target = Target::new(url, &headers, Format::Raw).map_err(|error| error.to_string())?;
        let (url, headers) =
            target.resolve(&target.destination(&Record::new(Some(key.into()), None))?);
        assert_eq!(headers["x-key"].as_bytes(), format!("is {key}").as_bytes());
        Ok(url.into())
    }

    #[test]
    fn a_record_s_text_stays_in_its_place() {
        let url = "http://a.example/b/{key}/c?d={key}";
        assert_eq!(
            resolved(url, "../é?&@#").unwrap(),
            "http://a.example/b/..%2F%C3%A9%3F%26%40%23/c?d=..%2F%C3%A9%3F%26%40%23"
        );
        assert_eq!(
            resolved(url, "%2e%2e").unwrap(),
            "http://a.example/b/%252e%252e/c?d=%252e%252e"
        );
        for key in ["", ".", "..", "a\r\nHost: other"] {
            assert!(resolved(url, key).is_err(), "{key}");
        }
        assert!(resolved("http://a.example/b/%2{key}%2e/c", "e").is_err());
        for url in [
            "http://{key}/",
            "http://a.example{key}",
            "http://a.example:{key}/",
            "{key}://a/",
            "http:///{key}/a",
        ] {
            assert!(resolved(url, "a").unwrap_err().contains("not the host"), "{url}");
        }
    }
}
