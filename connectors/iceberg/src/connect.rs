//! Translates the config of Apache Iceberg's sink for Kafka Connect, and of its predecessor from Tabular.

use shardgate_api::connect::Rule::{Combined, Converted, Ignored, Only, Refused, To};
use shardgate_api::connect::{ConnectClass, Rule, Translation, millis};

pub(crate) const APACHE: ConnectClass = ConnectClass {
    name: "org.apache.iceberg.connect.IcebergSinkConnector",
    marker: "iceberg.catalog.uri",
    keys: KEYS,
    finish,
};
pub(crate) const TABULAR: ConnectClass =
    ConnectClass { name: "io.tabular.iceberg.connect.IcebergSinkConnector", ..APACHE };

const COORDINATION: Rule =
    Ignored("tasks commit on their own, and keep their positions in the checkpoints");
const ONLY_REST: &str = "the sink uses a REST catalog. For Glue, set `iceberg.catalog.type=rest` and the URL `https://glue.REGION.amazonaws.com/iceberg`";
const ROUTING: &str = "a record's topic chooses its table. Set `sink.table=NAMESPACE.{topic}`, and route with a transform such as `regex_router`";
const CREDENTIALS: Rule = Refused(
    "the sink uses the credentials that the catalog vends, or the worker's own, such as AWS_ACCESS_KEY_ID",
);

const KEYS: &[(&str, Rule)] = &[
    ("iceberg.tables", Combined),
    ("iceberg.tables.dynamic-enabled", Only(&["false"], ROUTING)),
    ("iceberg.tables.route-field", Refused(ROUTING)),
    (
        "iceberg.tables.default-commit-branch",
        Only(&["main"], "the sink commits to the branch `main`"),
    ),
    ("iceberg.tables.default-id-columns", Combined),
    ("iceberg.tables.default-partition-by", Combined),
    ("iceberg.tables.auto-create-enabled", To("sink.create_table")),
    ("iceberg.tables.auto-create-props.*", Combined),
    ("iceberg.tables.evolve-schema-enabled", To("sink.evolve")),
    ("iceberg.tables.upsert-mode-enabled", Combined),
    (
        "iceberg.tables.cdc-field",
        Refused(
            "use the `debezium` transform and `sink.mode=upsert`, where a tombstone deletes its row",
        ),
    ),
    (
        "iceberg.tables.schema-force-optional",
        Only(&["true", "false"], "expected `true` or `false`"),
    ),
    ("iceberg.tables.schema-case-insensitive", Combined),
    ("iceberg.tables.write-props.*", Refused("set this property on the table itself")),
    (
        "iceberg.table.*",
        Refused(
            "use the keys for all tables, such as `iceberg.tables.default-partition-by`, with a pipeline for each table",
        ),
    ),
    ("iceberg.control.commit.interval-ms", Converted("commit.interval", millis)),
    ("iceberg.control.*", COORDINATION),
    ("iceberg.coordinator.*", COORDINATION),
    ("iceberg.connect.group-id", COORDINATION),
    ("iceberg.kafka.*", Ignored("it applies to the control topic, which the sink does not need")),
    (
        "iceberg.hadoop*",
        Refused("the sink does not use Hadoop. It writes to `s3://` and `file://`"),
    ),
    ("iceberg.catalog", Ignored("the catalog needs no name")),
    ("iceberg.catalog.type", Only(&["rest"], ONLY_REST)),
    ("iceberg.catalog.catalog-impl", Only(&["org.apache.iceberg.rest.RESTCatalog"], ONLY_REST)),
    ("iceberg.catalog.uri", To("sink.catalog.url")),
    ("iceberg.catalog.warehouse", To("sink.catalog.warehouse")),
    ("iceberg.catalog.token", To("sink.catalog.auth.token")),
    ("iceberg.catalog.credential", Combined),
    ("iceberg.catalog.oauth2-server-uri", Combined),
    ("iceberg.catalog.scope", Combined),
    ("iceberg.catalog.token-*", Ignored("the sink asks for a new token when it needs one")),
    ("iceberg.catalog.rest.sigv4-enabled", Combined),
    ("iceberg.catalog.rest.auth.type", Combined),
    ("iceberg.catalog.rest.auth.basic.username", To("sink.catalog.auth.username")),
    ("iceberg.catalog.rest.auth.basic.password", To("sink.catalog.auth.password")),
    ("iceberg.catalog.rest.signing-name", To("sink.catalog.auth.service")),
    ("iceberg.catalog.rest.signing-region", To("sink.catalog.auth.region")),
    (
        "iceberg.catalog.rest-metrics-reporting-enabled",
        Ignored("the sink reports no metrics to the catalog"),
    ),
    (
        "iceberg.catalog.header.X-Iceberg-Access-Delegation",
        Only(&["vended-credentials"], "the sink cannot have the catalog sign its requests"),
    ),
    ("iceberg.catalog.io-impl", Ignored("the table's location decides how files are written")),
    ("iceberg.catalog.client.region", To("sink.storage.region")),
    ("iceberg.catalog.client.assume-role.arn", To("sink.storage.assume_role.arn")),
    ("iceberg.catalog.client.assume-role.external-id", To("sink.storage.assume_role.external_id")),
    ("iceberg.catalog.s3.endpoint", To("sink.storage.endpoint")),
    (
        "iceberg.catalog.s3.path-style-access",
        Ignored("the sink picks the style from the endpoint and the bucket's name"),
    ),
    (
        "iceberg.catalog.s3.sse.type",
        Rule::Choice(
            "sink.storage.encryption.type",
            &[("s3", "sse_s3"), ("kms", "sse_kms"), ("dsse-kms", "dsse_kms")],
            "expected `s3`, `kms` or `dsse-kms`",
        ),
    ),
    ("iceberg.catalog.s3.sse.key", To("sink.storage.encryption.kms_key_id")),
    ("iceberg.catalog.s3.access-key-id", CREDENTIALS),
    ("iceberg.catalog.s3.secret-access-key", CREDENTIALS),
    ("iceberg.catalog.s3.session-token", CREDENTIALS),
];

fn finish(config: &mut Translation<'_>) {
    const TABLES: &str = "iceberg.tables";
    match config.get(TABLES) {
        Some(table) if table.contains(',') => config
            .refuse(TABLES, "a pipeline writes each record to one table. Make a pipeline for each"),
        Some(table) => config.set(TABLES, "sink.table", table),
        None if config.has("sink.table") => {}
        None => config.refuse(TABLES, "is required; add it"),
    }
    set_columns(config);
    set_login(config);
    // Kafka Connect's sink skips tombstones.
    config.drop_tombstones(TABLES);
}

fn set_columns(config: &mut Translation<'_>) {
    const KEY: &str = "iceberg.tables.default-id-columns";
    const PARTITIONS: &str = "iceberg.tables.default-partition-by";
    const UPSERT: &str = "iceberg.tables.upsert-mode-enabled";
    let creates_table = config.is("iceberg.tables.auto-create-enabled", "true");
    for (key, name, value) in config.with_prefix("iceberg.tables.auto-create-props.") {
        match creates_table {
            true => config.set(key, &format!("sink.properties.{name}"), value),
            false => config.note(key, "ignored: no table is created"),
        }
    }
    match config.get(PARTITIONS) {
        Some(terms) if creates_table => {
            let mut depth = 0;
            let is_separator = |each| {
                depth += i32::from(each == '(') - i32::from(each == ')');
                each == ',' && depth == 0
            };
            for (index, term) in terms.split(is_separator).enumerate() {
                config.set(PARTITIONS, &format!("sink.partition_by.{index}"), term.trim());
            }
        }
        Some(_) => config.note(PARTITIONS, "ignored: no table is created"),
        None => {}
    }
    if config.is(UPSERT, "true") {
        config.set(UPSERT, "sink.mode", "upsert");
    }
    match config.get(KEY) {
        Some(columns) if config.is(UPSERT, "true") || config.is("sink.mode", "upsert") => {
            config.set(KEY, "sink.key", columns)
        }
        Some(_) => config.note(
            KEY,
            "ignored: rows are only added. `sink.mode=upsert` replaces them by these columns",
        ),
        None => {}
    }
    if !config.is("iceberg.tables.evolve-schema-enabled", "true")
        && !config.has("sink.on_unknown_field")
    {
        config.set("iceberg.tables", "sink.on_unknown_field", "ignore");
    }
    if !config.is("iceberg.tables.schema-case-insensitive", "true") {
        config.note("iceberg.tables", "a field fills the column with its name in any letter case, and new columns are optional");
    }
}

fn set_login(config: &mut Translation<'_>) {
    const CREDENTIAL: &str = "iceberg.catalog.credential";
    const SERVER: &str = "iceberg.catalog.oauth2-server-uri";
    const TYPE: &str = "iceberg.catalog.rest.auth.type";
    if config.is("iceberg.catalog.rest.sigv4-enabled", "true") || config.is(TYPE, "sigv4") {
        config.set(TYPE, "sink.catalog.auth.type", "sigv4");
    } else if config.get(TYPE).is_some()
        && !["none", "basic", "oauth2"].iter().any(|known| config.is(TYPE, known))
    {
        config.refuse(TYPE, "expected `none`, `basic`, `oauth2` or `sigv4`");
    }
    let Some(credential) = config.get(CREDENTIAL) else { return };
    // A reference such as `${file:PATH}` has a colon of its own.
    let Some((id, secret)) =
        credential.split_once(':').filter(|(id, _)| !id.contains("${") || id.ends_with('}'))
    else {
        return config.refuse(
            CREDENTIAL,
            "expected `CLIENT_ID:SECRET`, where only the secret is a `${...}`",
        );
    };
    let own_server = format!(
        "{}/v1/oauth/tokens",
        config.get(APACHE.marker).unwrap_or_default().trim_end_matches('/')
    );
    config.set(CREDENTIAL, "sink.catalog.auth.client_id", id);
    config.set(CREDENTIAL, "sink.catalog.auth.client_secret", secret);
    config.set(
        SERVER,
        "sink.catalog.auth.token_endpoint",
        config.get(SERVER).unwrap_or(&own_server),
    );
    config.set(
        CREDENTIAL,
        "sink.catalog.auth.scope",
        config.get("iceberg.catalog.scope").unwrap_or("catalog"),
    );
}
