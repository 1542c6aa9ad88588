//! Translates Kafka Connect's `key.converter` and `value.converter` to `decode` and `encode`
//! transforms.

use super::Config;

/// A key of the flat config, the path within the transform that it sets, and the value.
pub(super) type Setting = (String, String, String);

/// A key of the flat config and its error message.
pub(super) type KeyError = (String, &'static str);

const CLASSES: [(&str, &str, Option<&str>); 6] = [
    ("org.apache.kafka.connect.converters", "ByteArrayConverter", None),
    ("org.apache.kafka.connect.storage", "StringConverter", None),
    ("org.apache.kafka.connect.json", "JsonConverter", Some("connect_json")),
    ("io.confluent.connect.avro", "AvroConverter", Some("avro")),
    ("io.confluent.connect.protobuf", "ProtobufConverter", Some("protobuf")),
    ("io.confluent.connect.json", "JsonSchemaConverter", Some("json_schema")),
];

/// These options tune Kafka Connect's own data model and caches, which Shardgate does not have.
const IGNORED: [&str; 11] = [
    "basic.auth.credentials.source",
    "bearer.auth.credentials.source",
    "connect.meta.data",
    "enhanced.avro.schema.support",
    "enhanced.protobuf.schema.support",
    "latest.compatibility.strict",
    "normalize.schemas",
    "schema.registry.ssl.truststore.type",
    "schemas.cache.config",
    "schemas.cache.size",
    "use.latest.version",
];

pub(super) fn is_converter_key(key: &str) -> bool {
    ["key.converter", "value.converter"].iter().any(|own| {
        key.strip_prefix(own).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    })
}

/// The settings of the transform that replaces the converter of `part` (key or value). `None` if
/// the bytes pass through unchanged.
pub(super) fn transform(
    config: &Config,
    part: &str,
    encodes: bool,
) -> Result<Option<Vec<Setting>>, KeyError> {
    let own = format!("{part}.converter");
    let mut options = config
        .iter()
        .filter_map(|(key, value)| Some((key, key.strip_prefix(&own)?.strip_prefix('.')?, value)));
    let Some(class) = config.get(&own) else {
        return options.next().map_or(Ok(None), |(key, ..)| {
            Err((key.clone(), "has no effect unless the converter is named"))
        });
    };
    let is_named = |(package, name, _): &&(&str, &str, _)| {
        [format!("{package}.{name}"), (*name).into()]
            .iter()
            .any(|known| known.eq_ignore_ascii_case(class.trim()))
    };
    let Some((.., format)) = CLASSES.iter().find(is_named) else {
        return Err((
            own,
            "expected Kafka's ByteArrayConverter, StringConverter or JsonConverter, or Confluent's AvroConverter, ProtobufConverter or JsonSchemaConverter",
        ));
    };
    let (mut format, mut settings) = (*format, Vec::new());
    for (key, option, value) in options {
        let (lower, refuse) = (value.trim().to_lowercase(), |message| Err((key.clone(), message)));
        let place = match option
            .strip_prefix(part)
            .and_then(|rest| rest.strip_prefix('.'))
            .unwrap_or(option)
        {
            "schemas.enable" if lower == "false" && format == Some("connect_json") => {
                format = None;
                continue;
            }
            "schemas.enable" if lower == "true" || lower == "false" => continue,
            "schemas.enable" => return refuse("expected `true` or `false`"),
            option if IGNORED.contains(&option) => continue,
            "subject.name.strategy" | "auto.register.schemas" | "subject" if !encodes => continue,
            "subject.name.strategy" if lower.rsplit('.').next() == Some("topicnamestrategy") => {
                continue;
            }
            "subject.name.strategy" => {
                return refuse(
                    "only TopicNameStrategy is supported; set the converter's `subject` instead",
                );
            }
            "auto.register.schemas" => "register",
            "schema.registry.url" => "registry.url",
            "basic.auth.user.info" | "schema.registry.basic.auth.user.info" => {
                "registry.auth.credentials"
            }
            "bearer.auth.token" => "registry.auth.token",
            "schema.registry.ssl.truststore.location" => "registry.tls.ca_file",
            option if option.starts_with("schema.registry.ssl.") => {
                return refuse("is not supported; give PEM files below `registry.tls` instead");
            }
            option => option,
        };
        settings.push((key.clone(), place.to_owned(), value.clone()));
    }
    let Some(format) = format else {
        return settings.pop().map_or(Ok(None), |(key, ..)| {
            Err((key, "has no effect, since records keep their bytes"))
        });
    };
    let finds_schemas =
        |(_, place, _): &Setting| place.starts_with("registry") || place.starts_with("schema");
    if format != "connect_json" && !settings.iter().any(finds_schemas) {
        return Err((own, "needs a `schema.registry.url`"));
    }
    let kind = if encodes { "encode" } else { "decode" };
    let fixed = [
        ("type", kind),
        ("id", &format!("{part}-converter")),
        ("format", format),
        ("apply_to", part),
    ];
    settings.extend(fixed.map(|(place, value)| (own.clone(), place.into(), value.into())));
    Ok(Some(settings))
}
