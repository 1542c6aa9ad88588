//! Translates Kafka Connect's `key.converter` and `value.converter` to `decode` and `encode`
//! transforms.

use shardgate_api::connect::Rule::{Choice, Combined, Ignored, Only, Refused, To};
use shardgate_api::connect::{Rule, Setting, Translation};

use super::{Config, Unflattened};

const GLUE: &str = "com.amazonaws.services.schemaregistry.kafkaconnect";

/// The package and name of each class, and its format. Without a format, records keep their bytes.
const CLASSES: [(&str, &str, Option<&str>); 9] = [
    ("org.apache.kafka.connect.converters", "ByteArrayConverter", None),
    ("org.apache.kafka.connect.storage", "StringConverter", None),
    ("org.apache.kafka.connect.json", "JsonConverter", Some("connect_json")),
    ("io.confluent.connect.avro", "AvroConverter", Some("avro")),
    ("io.confluent.connect.protobuf", "ProtobufConverter", Some("protobuf")),
    ("io.confluent.connect.json", "JsonSchemaConverter", Some("json_schema")),
    (GLUE, "AWSKafkaAvroConverter", Some("avro")),
    (GLUE, "protobuf.ProtobufSchemaConverter", Some("protobuf")),
    (GLUE, "jsonschema.JsonSchemaConverter", Some("json_schema")),
];

const DATA_MODEL: Rule = Ignored("it tunes Kafka Connect's own data model");
const CACHE: Rule = Ignored("Shardgate sizes its own cache of schemas");
const INFERRED: Rule = Ignored("the kind of login follows from the other keys");
const FOR_WRITING: Rule = Ignored("it applies only to writing");

/// The options of a converter, without its prefix. Any other option is a key of the transform.
const RULES: &[(&str, Rule)] = &[
    ("plugin.version", Combined),
    ("schemas.enable", Combined),
    (
        "replace.null.with.default",
        Only(&["false"], "a null stays null. Set `false`, or fill in a default with `jq`"),
    ),
    (
        "ignore.default.for.nullables",
        Only(&["true"], "a null stays null. Set `true`, or fill in a default with `jq`"),
    ),
    ("schema.registry.url", To("registry.url")),
    ("normalize.schemas", To("registry.normalize")),
    ("basic.auth.user.info", To("registry.auth.credentials")),
    ("schema.registry.basic.auth.user.info", To("registry.auth.credentials")),
    ("basic.auth.credentials.source", INFERRED),
    ("bearer.auth.credentials.source", INFERRED),
    ("bearer.auth.token", To("registry.auth.token")),
    ("bearer.auth.issuer.endpoint.url", To("registry.auth.token_endpoint")),
    ("bearer.auth.client.id", To("registry.auth.client_id")),
    ("bearer.auth.client.secret", To("registry.auth.client_secret")),
    ("bearer.auth.scope", To("registry.auth.scope")),
    ("bearer.auth.logical.cluster", To("registry.auth.logical_cluster")),
    ("bearer.auth.identity.pool.id", To("registry.auth.identity_pool_id")),
    ("schema.registry.ssl.truststore.location", To("registry.tls.ca_file")),
    ("schema.registry.ssl.truststore.type", Ignored("the file must be PEM")),
    (
        "schema.registry.ssl.*",
        Refused("is not supported; give PEM files below `registry.tls` instead"),
    ),
    ("connect.meta.data", DATA_MODEL),
    ("enhanced.avro.schema.support", DATA_MODEL),
    ("enhanced.protobuf.schema.support", DATA_MODEL),
    ("latest.compatibility.strict", Ignored("each record is checked against the schema")),
    ("schemas.cache.config", CACHE),
    ("schemas.cache.size", CACHE),
    ("region", To("registry.region")),
    ("endpoint", To("registry.endpoint")),
    ("assumeRoleArn", To("registry.assume_role.arn")),
    ("assumeRoleSessionName", To("registry.assume_role.session_name")),
    ("avroRecordType", DATA_MODEL),
    ("protobufMessageType", DATA_MODEL),
    ("dataFormat", Ignored("the converter's class gives the format")),
    ("timeToLiveMillis", CACHE),
    ("cacheSize", CACHE),
];

const STRATEGIES: &[(&str, &str)] = &[
    ("io.confluent.kafka.serializers.subject.TopicNameStrategy", ""),
    ("io.confluent.kafka.serializers.subject.RecordNameStrategy", "{record}"),
    ("io.confluent.kafka.serializers.subject.TopicRecordNameStrategy", "{topic}-{record}"),
    ("TopicNameStrategy", ""),
    ("RecordNameStrategy", "{record}"),
    ("TopicRecordNameStrategy", "{topic}-{record}"),
];

const ID_SERIALIZERS: &[(&str, &str)] = &[
    ("io.confluent.kafka.serializers.schema.id.PrefixSchemaIdSerializer", "prefix"),
    ("io.confluent.kafka.serializers.schema.id.HeaderSchemaIdSerializer", "header"),
];

const ENCODE_RULES: &[(&str, Rule)] = &[
    (
        "subject.name.strategy",
        Choice(
            "subject",
            STRATEGIES,
            "expected one of Confluent's strategies; or set the converter's `subject`",
        ),
    ),
    (
        "schema.id.serializer",
        Choice(
            "id_in",
            ID_SERIALIZERS,
            "expected Confluent's PrefixSchemaIdSerializer or HeaderSchemaIdSerializer",
        ),
    ),
    (
        "decimal.format",
        Only(
            &["BASE64"],
            "the envelope holds decimals in base64, which every JsonConverter reads. Set `BASE64`",
        ),
    ),
    ("auto.register.schemas", Combined),
    ("schemaAutoRegistrationEnabled", Combined),
    ("use.latest.version", Combined),
    ("registry.name", To("registry.name")),
    ("schemaName", To("subject")),
    ("compression", To("registry.compression")),
    ("compatibility", To("registry.compatibility")),
];

const DECODE_RULES: &[(&str, Rule)] = &[
    ("decimal.format", Ignored("decimals are read in either format")),
    (
        "schema.id.deserializer",
        Ignored("an id is read from the header if there is one, and else from the prefix"),
    ),
    ("subject", Combined),
];

pub(super) fn is_converter_key(key: &str) -> bool {
    ["key.converter", "value.converter"].iter().any(|own| {
        key.strip_prefix(own).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    })
}

/// The settings of the transform that replaces the converter of `part` (key or value). `None` if
/// the bytes pass through unchanged. Errors and notes go to `result`.
pub(super) fn transform(
    config: &Config,
    part: &str,
    encodes: bool,
    result: &mut Unflattened,
) -> Option<Vec<Setting>> {
    let own = format!("{part}.converter");
    // Each option's flat key. Some options repeat the part, as in `value.converter.value.subject.name.strategy`.
    let flat_keys: Config = config
        .keys()
        .filter_map(|key| {
            let option = key.strip_prefix(&own)?.strip_prefix('.')?;
            Some((
                option
                    .strip_prefix(part)
                    .and_then(|rest| rest.strip_prefix('.'))
                    .unwrap_or(option)
                    .to_owned(),
                key.clone(),
            ))
        })
        .collect();
    let options: Config =
        flat_keys.iter().map(|(option, key)| (option.clone(), config[key].clone())).collect();
    let mut translation = Translation::new(&options);
    let format = match config.get(&own) {
        Some(class) => translate(class.trim(), &options, encodes, &mut translation),
        None => {
            options.keys().for_each(|option| {
                translation.refuse(option, "has no effect unless the converter is named")
            });
            None
        }
    };
    let flat_key = |option: &str| flat_keys.get(option).unwrap_or(&own).clone();
    result.diagnostics.extend(
        translation.errors.into_iter().map(|(option, message)| (flat_key(&option), message)),
    );
    result
        .notes
        .extend(translation.notes.into_iter().map(|(option, note)| (flat_key(&option), note)));
    let fixed = [
        ("type", if encodes { "encode" } else { "decode" }),
        ("id", &format!("{part}-converter")),
        ("format", format?),
        ("apply_to", part),
    ];
    let settings = translation.settings.into_iter().filter(|setting| !setting.value.is_empty());
    let settings =
        settings.map(|setting| Setting::new(&flat_key(&setting.key), setting.path, setting.value));
    Some(settings.chain(fixed.map(|(path, value)| Setting::new(&own, path, value))).collect())
}

/// Returns the format, unless records keep their bytes. The empty key stands for the converter itself.
fn translate(
    class: &str,
    options: &Config,
    encodes: bool,
    translation: &mut Translation<'_>,
) -> Option<&'static str> {
    let is_named = |(package, name, _): &&(&str, &str, _)| {
        class.eq_ignore_ascii_case(&format!("{package}.{name}")) || class.eq_ignore_ascii_case(name)
    };
    let Some(&(package, _, mut format)) = CLASSES.iter().find(is_named) else {
        translation.refuse("", "expected Kafka's ByteArrayConverter, StringConverter or JsonConverter, or one of Confluent's or AWS Glue's converters for Avro, Protobuf or JSON Schema");
        return None;
    };
    if translation.is("schemas.enable", "false") {
        format = format.filter(|format| *format != "connect_json");
    } else if translation.get("schemas.enable").is_some()
        && !translation.is("schemas.enable", "true")
    {
        translation.refuse("schemas.enable", "expected `true` or `false`");
    }
    if format.is_none() {
        let unused = Ignored("records keep their bytes");
        translation
            .apply_rules(&[("decimal.format", unused), ("replace.null.with.default", unused)]);
    }
    translation.apply_rules(RULES);
    if encodes {
        translation.apply_rules(ENCODE_RULES);
    } else {
        translation.apply_rules(DECODE_RULES);
        translation.apply_rules(&Vec::from_iter(
            ENCODE_RULES.iter().map(|(option, _)| (*option, FOR_WRITING)),
        ));
    }
    for (option, value) in options {
        if !translation.handled.contains(option.as_str()) {
            translation.set(option, option, value);
        }
    }
    let Some(format) = format else {
        for Setting { key, .. } in std::mem::take(&mut translation.settings) {
            translation.refuse(&key, "has no effect, since records keep their bytes");
        }
        return None;
    };
    let has =
        |prefix: &str| translation.settings.iter().any(|setting| setting.path.starts_with(prefix));
    let (has_registry, has_schema) = (has("registry"), has("schema"));
    if package == GLUE {
        translation.set("", "registry.type", "glue");
    } else if format != "connect_json" && !has_registry && !has_schema {
        translation.refuse("", "needs a `schema.registry.url`");
        return None;
    }
    if encodes && format != "connect_json" {
        let key =
            if package == GLUE { "schemaAutoRegistrationEnabled" } else { "auto.register.schemas" };
        translation.get(key).inspect(|value| translation.set(key, "register", *value));
        let has_choice = has_schema
            || translation.is("use.latest.version", "true")
            || ["derive", "version", "on_unknown_field"].iter().any(|key| translation.has(key));
        if translation.is(key, "true") && !has_choice {
            translation.set(key, "derive", "true");
        }
    }
    Some(format)
}
