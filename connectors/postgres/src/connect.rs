//! Translates the configs of Confluent's and Debezium's JDBC sinks.

use shardgate_api::connect::Rule::{Choice, Combined, Converted, Ignored, Only, Refused, To};
use shardgate_api::connect::{ConnectClass, Rule, Translation};

pub(crate) const CLASSES: &[ConnectClass] = &[
    ConnectClass {
        name: "io.confluent.connect.jdbc.JdbcSinkConnector",
        marker: "connection.url",
        keys: CONFLUENT,
        finish: finish_confluent,
    },
    ConnectClass {
        name: "io.debezium.connector.jdbc.JdbcSinkConnector",
        marker: "connection.url",
        keys: DEBEZIUM,
        finish: finish_debezium,
    },
];

const RETRIES: Rule = Ignored("a failure is retried without a limit");
const BATCHES: Rule = Ignored("the sink sizes its own batches");
const UTC: Rule = Only(
    &["UTC", "Etc/UTC", "GMT", "Z"],
    "times are stored in UTC. Use `timestamptz` columns, which any session can show in its own zone",
);

const COMMON: &[(&str, Rule)] = &[
    ("connection.url", To("sink.url")),
    ("connection.password", To("sink.password")),
    (
        "insert.mode",
        Choice(
            "sink.mode",
            &[("insert", "insert"), ("upsert", "upsert")],
            "expected `insert` or `upsert`; `upsert` also updates",
        ),
    ),
    ("delete.enabled", Combined),
    ("batch.size", BATCHES),
    ("connection.*", Refused("put this parameter in `connection.url`")),
    (
        "errors.deadletterqueue.topic.name",
        Converted("errors.dead_letter_table", |topic| Ok(topic.replace(['.', '-'], "_"))),
    ),
];

const CONFLUENT: &[(&str, Rule)] = &[
    ("connection.user", To("sink.user")),
    ("table.name.format", Combined),
    ("pk.mode", Combined),
    ("pk.fields", Combined),
    ("fields.whitelist", Combined),
    ("auto.create", To("sink.create_table")),
    ("auto.evolve", To("sink.evolve")),
    (
        "quote.sql.identifiers",
        Choice(
            "sink.lowercase_names",
            &[("always", "false"), ("never", "true")],
            "expected `always` or `never`",
        ),
    ),
    ("dialect.name", Only(&["PostgreSqlDatabaseDialect"], "this sink writes only to PostgreSQL")),
    ("db.timezone", UTC),
    ("date.timezone", Only(&["UTC", "DB_TIMEZONE"], "expected `UTC` or `DB_TIMEZONE`")),
    ("table.types", Ignored("the sink writes to any kind of table")),
    (
        "replace.null.with.default",
        Only(&["false"], "a null stays null. Remove the key, or fill in a default with `jq`"),
    ),
    (
        "timestamp.fields.list",
        Refused("convert each of these fields with a `TimestampConverter` transform"),
    ),
    ("timestamp.precision.mode", Ignored("it applies only to `timestamp.fields.list`")),
    ("connection.attempts", RETRIES),
    ("connection.backoff.ms", RETRIES),
    ("max.retries", RETRIES),
    ("retry.backoff.ms", RETRIES),
    ("mssql.*", Ignored("it is for SQL Server")),
    ("trim.sensitive.log", Ignored("the server's details, which quote a row, are never logged")),
];

const DEBEZIUM: &[(&str, Rule)] = &[
    ("connection.username", To("sink.user")),
    ("collection.name.format", Combined),
    ("table.name.format", Combined),
    ("primary.key.mode", Combined),
    ("primary.key.fields", Combined),
    ("field.include.list", Combined),
    ("field.exclude.list", Combined),
    ("schema.evolution", Combined),
    ("truncate.enabled", Combined),
    ("quote.identifiers", Combined),
    ("use.time.zone", UTC),
    ("database.time_zone", UTC),
    (
        "collection.naming.strategy",
        Only(
            &[
                "io.debezium.sink.naming.DefaultCollectionNamingStrategy",
                "io.debezium.connector.jdbc.naming.DefaultCollectionNamingStrategy",
            ],
            "name tables with `collection.name.format` and a `RegexRouter`",
        ),
    ),
    (
        "table.naming.strategy",
        Only(
            &["io.debezium.connector.jdbc.naming.DefaultTableNamingStrategy"],
            "name tables with `collection.name.format` and a `RegexRouter`",
        ),
    ),
    (
        "column.naming.strategy",
        Only(
            &["io.debezium.connector.jdbc.naming.DefaultColumnNamingStrategy"],
            "rename fields with `ReplaceField`",
        ),
    ),
    ("use.reduction.buffer", BATCHES),
    ("flush.max.retries", RETRIES),
    ("flush.retry.delay.ms", RETRIES),
    ("connection.restart.on.errors", RETRIES),
    ("connection.provider", Ignored("each task has one connection")),
    ("connection.pool.*", Ignored("each task has one connection")),
    (
        "dialect.postgres.postgis.schema",
        Ignored("geometries are sent as text, which needs no function of PostGIS"),
    ),
    ("dialect.sqlserver.*", Ignored("it is for SQL Server")),
    (
        "hibernate.dialect",
        Only(&["org.hibernate.dialect.PostgreSQLDialect"], "this sink writes only to PostgreSQL"),
    ),
];

fn finish_confluent(config: &mut Translation<'_>) {
    finish_common(config, "pk.mode", "pk.fields");
    let format = config.get("table.name.format").unwrap_or("${topic}");
    set_table(config, "table.name.format", format, ("${topic}", "{topic}"));
    if format.contains("${topic}")
        && config.get("transforms").is_none()
        && config.get("topics").is_some_and(|topics| topics.contains('.'))
    {
        config.refuse(
            "topics",
            "Confluent's sink reads a dot in a topic's name as the end of a schema, and this sink keeps its tables in one schema. \
             Set `table.name.format` to `SCHEMA.{table}` for the part after the last dot",
        );
    } else if format.contains("${topic}")
        && config.get("topics").is_none_or(|topics| topics.contains('.'))
    {
        config.note("table.name.format", "a dot in a topic's name becomes part of the table's name, and does not select a schema");
    }
    config.set("connector.class", "sink.on_truncate", "ignore");
    if let Some(fields) = config.get("fields.whitelist") {
        let key = config.get("pk.fields").unwrap_or_default();
        config.add_transform(
            "fields.whitelist",
            &[("type", "replace_field"), ("include", &format!("{fields},{key}"))],
        );
    }
}

fn finish_debezium(config: &mut Translation<'_>) {
    finish_common(config, "primary.key.mode", "primary.key.fields");
    let key = if config.get("table.name.format").is_some() {
        "table.name.format"
    } else {
        "collection.name.format"
    };
    let format = config.get(key).unwrap_or("${topic}");
    let routes_by_table = format.contains("${source.table}");
    let placeholder = if routes_by_table {
        ("${source.table}", "{topic}")
    } else {
        ("${topic}", "{topic_underscored}")
    };
    set_table(config, key, format, placeholder);
    config.set(
        "quote.identifiers",
        "sink.lowercase_names",
        (!config.is("quote.identifiers", "true")).to_string(),
    );
    config.set(
        "truncate.enabled",
        "sink.on_truncate",
        if config.is("truncate.enabled", "true") { "truncate" } else { "ignore" },
    );
    match config.get("schema.evolution").map(str::to_lowercase).as_deref() {
        Some("basic") => ["sink.create_table", "sink.evolve"]
            .iter()
            .for_each(|path| config.set("schema.evolution", path, "true")),
        None | Some("none" | "validate-only") => {}
        Some(_) => config.refuse("schema.evolution", "expected `none` or `basic`"),
    }
    let route = routes_by_table.then_some(("route_by_table", "true"));
    config.add_transform(
        "connector.class",
        &Vec::from_iter([("type", "debezium")].into_iter().chain(route)),
    );
    for (key, list) in [("field.include.list", "include"), ("field.exclude.list", "exclude")] {
        match config.get(key) {
            Some(fields) if fields.contains(':') => {
                config.refuse(key, "a field of one topic needs a `ReplaceField` transform with a `TopicNameMatches` predicate");
            }
            Some(fields) => config.add_transform(key, &[("type", "replace_field"), (list, fields)]),
            None => {}
        }
    }
}

/// `mode_key` and `fields_key` are the class's keys for the primary key.
fn finish_common(config: &mut Translation<'_>, mode_key: &str, fields_key: &str) {
    config.apply_rules(COMMON);
    let is_upsert = config.is("insert.mode", "upsert");
    match config.get(mode_key).unwrap_or("none").to_lowercase().as_str() {
        "none" if is_upsert => config.refuse(mode_key, "`upsert` needs `record_key` or `record_value`"),
        "none" => {}
        "record_value" if is_upsert && config.get(fields_key).is_none() => {
            config.refuse(fields_key, "is required with `record_value`. List the fields that identify a row");
        }
        "record_key" | "record_value" if is_upsert => {
            config.get(fields_key).inspect(|fields| config.set(fields_key, "sink.key", *fields));
        }
        "record_key" | "record_value" if config.get("insert.mode").is_none_or(|_| config.is("insert.mode", "insert")) => config.refuse(
            mode_key,
            "needs `insert.mode=upsert`. For plain inserts, set `none`: each record is written exactly once without a key",
        ),
        "record_key" | "record_value" => {}
        _ => config.refuse(
            mode_key,
            "expected `none`, `record_key` or `record_value`. A record's offset is not needed, because each record is written exactly once",
        ),
    }
    // Without `delete.enabled`, Confluent's sink fails on a tombstone, and Debezium's skips it.
    let otherwise = if mode_key == "pk.mode" { "reject" } else { "ignore" };
    let on_tombstone = if config.is("delete.enabled", "true") { "delete" } else { otherwise };
    config.set("delete.enabled", "sink.on_tombstone", on_tombstone);
    for key in ["delete.enabled", "truncate.enabled", "quote.identifiers"] {
        if config.get(key).is_some() && !config.is(key, "true") && !config.is(key, "false") {
            config.refuse(key, "expected `true` or `false`");
        }
    }
    if config.get("errors.deadletterqueue.topic.name").is_some() {
        config.note(
            "errors.deadletterqueue.topic.name",
            "dead letters go to a table of this name, so that they commit with the rows",
        );
    }
}

fn set_table(config: &mut Translation<'_>, key: &str, format: &str, (theirs, ours): (&str, &str)) {
    let mut table = format.replace(theirs, ours);
    if table.contains("${source.") || table.contains("${topic}") || table.matches('.').count() > 1 {
        config.refuse(
            key,
            "expected `NAME` or `SCHEMA.NAME` with a fixed schema, and one kind of placeholder. Use a pipeline for each schema",
        );
        table = "refused".into();
    }
    config.set(key, "sink.table", table);
}
