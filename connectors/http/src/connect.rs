//! Translates the config of Confluent's HTTP sink.

use shardgate_api::connect::Rule::{Choice, Combined, Converted, Ignored, Only, Refused, To};
use shardgate_api::connect::{ConnectClass, Rule, Translation, millis};

pub(crate) const CONFLUENT: ConnectClass = ConnectClass {
    name: "io.confluent.connect.http.HttpSinkConnector",
    marker: "http.api.url",
    keys: KEYS,
    finish,
};

const RETRIES: Rule =
    Ignored("the sink retries until the records are accepted, with pauses of its own");
const REWRITE: Rule = Refused("change the value with a `jq` transform");
const PEM: &str =
    "give PEM files in `sink.tls.ca_file`, `sink.tls.cert_file` and `sink.tls.key_file`";

const KEYS: &[(&str, Rule)] = &[
    (
        "http.api.url",
        Converted("sink.url", |url| {
            Ok(url.replace("${topic}", "{topic}").replace("${key}", "{key}"))
        }),
    ),
    (
        "request.method",
        Choice(
            "sink.method",
            &[("POST", "post"), ("PUT", "put"), ("PATCH", "patch")],
            "expected `POST`, `PUT` or `PATCH`",
        ),
    ),
    ("headers", Combined),
    ("header.separator", Combined),
    ("request.body.format", Combined),
    ("batch.max.size", Combined),
    ("batch.json.as.array", Combined),
    ("batch.prefix", Combined),
    ("batch.suffix", Combined),
    ("batch.separator", Combined),
    ("batch.key.pattern", Refused("records share a request if they have the same URL and headers")),
    ("regex.*", REWRITE),
    ("auth.type", Combined),
    ("connection.user", To("sink.auth.username")),
    ("connection.password", To("sink.auth.password")),
    ("oauth2.token.url", To("sink.auth.token_endpoint")),
    ("oauth2.client.id", To("sink.auth.client_id")),
    ("oauth2.client.secret", To("sink.auth.client_secret")),
    ("oauth2.client.scope", To("sink.auth.scope")),
    ("oauth2.token.property", Only(&["access_token"], "the token must be in `access_token`")),
    ("oauth2.client.auth.mode", Only(&["header"], "the client's secret is sent with HTTP Basic")),
    ("behavior.on.null.values", Combined),
    (
        "behavior.on.error",
        Only(
            &["fail"],
            "a refused record is never dropped. Set `fail`, and `errors.deadletterqueue.topic.name` to keep going",
        ),
    ),
    ("max.retries", RETRIES),
    ("retry.backoff.*", RETRIES),
    ("retry.on.status.codes", Ignored("408, 429 and 5xx are retried; see `sink.statuses`")),
    ("http.request.timeout.ms", Converted("sink.timeout", millis)),
    ("http.connect.timeout.ms", Ignored("`sink.timeout` covers connecting too")),
    ("http.proxy.*", Refused("set HTTPS_PROXY for the worker")),
    ("https.ssl.protocol", Ignored("the sink uses TLS 1.2 or 1.3")),
    ("https.host.verifier.enabled", Only(&["true"], "the server's name is always verified")),
    ("https.ssl.*", Refused(PEM)),
    ("report.errors.as", Ignored("responses are not stored")),
    ("reporter.bootstrap.servers", Ignored("responses are not stored")),
    ("reporter.result.topic.name", Refused("responses are not stored; remove this key")),
    (
        "reporter.error.topic.name",
        Refused("set `errors.deadletterqueue.topic.name`, which gets the refused records"),
    ),
    ("reporter.*", Ignored("responses are not stored")),
];

fn finish(config: &mut Translation<'_>) {
    const HEADERS: &str = "headers";
    let separator = config.get("header.separator").unwrap_or("|");
    for header in config.get(HEADERS).into_iter().flat_map(|headers| headers.split(separator)) {
        match header.split_once(':') {
            Some((name, value)) => {
                config.set(HEADERS, &format!("sink.headers.{}", name.trim()), value.trim())
            }
            None => config.refuse(HEADERS, "expected `NAME:VALUE` for each header"),
        }
    }
    set_format(config);

    const AUTH: &str = "auth.type";
    match config.get(AUTH).map(str::to_lowercase).as_deref() {
        Some("basic") => config.set(AUTH, "sink.auth.type", "basic"),
        Some("oauth2") => config.set(AUTH, "sink.auth.type", "oauth"),
        None | Some("none")
            if config.get("connection.user").or(config.get("oauth2.token.url")).is_none() => {}
        _ => config
            .refuse(AUTH, "expected `BASIC` or `OAUTH2` with their keys, or `NONE` without them"),
    }
    const NULLS: &str = "behavior.on.null.values";
    match config.get(NULLS).map(str::to_lowercase).as_deref() {
        None | Some("ignore" | "log") => config.drop_tombstones(NULLS),
        Some("fail") => {}
        Some(_) => config.refuse(
            NULLS,
            "expected `ignore` or `fail`. For deletions, add a pipeline with `sink.method=delete`",
        ),
    }
}

fn set_format(config: &mut Translation<'_>) {
    const SIZE: &str = "batch.max.size";
    let size = config.get(SIZE).unwrap_or("1");
    let frame = ["batch.prefix", "batch.separator", "batch.suffix"].map(|key| config.get(key));
    let is_json = config.is("request.body.format", "json");
    let format = match frame {
        _ if config.has("sink.format") => return,
        _ if is_json && size == "1" && config.is("batch.json.as.array", "false") => "raw",
        [None, None | Some(","), None] if is_json => "json_array",
        [Some("["), None | Some(","), Some("]")] => "json_array",
        [None, _, None] if size == "1" => "raw",
        // A line break is trimmed from the value.
        [None, None, None] if config.has("batch.separator") => "jsonl",
        _ => {
            let reason = "a batch is a JSON array or lines of JSON. Set `request.body.format=json`, or `sink.format=jsonl`";
            return config.refuse(SIZE, reason);
        }
    };
    config.set(SIZE, "sink.format", format);
    if format != "raw" {
        config.set(SIZE, "sink.batch.max_records", size);
    }
}
