//! The keys that Kafka Connect itself gives every connector.

use shardgate_api::connect::Rule;
use shardgate_api::connect::Rule::{Choice, Converted, Ignored, Only, Refused, To};

pub(super) const DEAD_LETTERS: &str = "errors.deadletterqueue.topic.name";

const RETRIES: Rule = Ignored("a failure is retried without a limit");
const ONE_VERSION: Rule = Ignored("a worker has one version of each plugin");
const TUNING: Rule = Ignored("Shardgate tunes its own Kafka clients");
const NO_LICENSE: Rule = Ignored("no licence is needed");
const CLIENT: Rule = Refused(
    "give the Kafka side `brokers`, `tls`, `auth` and librdkafka's `properties`, as in `source.auth.username`",
);

pub(super) const RULES: &[(&str, Rule)] = &[
    ("tasks.max", To("tasks")),
    ("tasks.max.enforce", Ignored("a pipeline never has more tasks than `tasks.max`")),
    ("connector.plugin.version", ONE_VERSION),
    ("key.converter.plugin.version", ONE_VERSION),
    ("value.converter.plugin.version", ONE_VERSION),
    ("header.converter.plugin.version", ONE_VERSION),
    ("config.action.reload", Ignored("secrets are read again after a failed login")),
    ("confluent.license", NO_LICENSE),
    ("confluent.topic*", NO_LICENSE),
    (
        "state",
        Refused("use `initial_state` beside `config`, or the routes that pause, stop and resume"),
    ),
    (
        "offsets.storage.topic",
        Refused("each pipeline has a checkpoint topic, named by the worker file's `names`"),
    ),
    (
        "header.converter",
        Only(
            &["org.apache.kafka.connect.converters.ByteArrayConverter"],
            "headers keep their bytes; remove this key",
        ),
    ),
    ("header.converter.*", Refused("headers keep their bytes; remove this key")),
    ("transaction.boundary", Only(&["poll", "interval"], "expected `poll` or `interval`")),
    (
        "transaction.boundary.interval.ms",
        Converted("commit.interval", |millis| Ok(format!("{millis}ms"))),
    ),
    (DEAD_LETTERS, To("errors.dead_letter_topic")),
    ("errors.retry.timeout", RETRIES),
    ("errors.retry.delay.max.ms", RETRIES),
    ("errors.log.enable", Ignored("failures are always logged")),
    ("errors.log.include.messages", Ignored("records are never logged")),
    (
        "errors.deadletterqueue.topic.replication.factor",
        Ignored("the topic gets 3 replicas, or fewer in a smaller cluster"),
    ),
    (
        "errors.deadletterqueue.context.headers.enable",
        Ignored("dead letters always have these headers"),
    ),
    ("topic.creation.enable", Only(&["true"], "set `create_topics: false` in the worker file")),
    ("topic.creation.default.partitions", To("sink.partitions")),
    ("topic.creation.default.replication.factor", To("sink.replication_factor")),
    ("topic.creation.default.*", To("sink.topic_config.*")),
    (
        "topic.creation.*",
        Refused(
            "all new topics of a pipeline get the same settings. Use `topic.creation.default.*`, or create the topics first",
        ),
    ),
    ("producer.override.bootstrap.servers", To("sink.brokers")),
    ("producer.override.compression.type", To("sink.properties.compression.type")),
    ("producer.override.linger.ms", To("sink.properties.linger.ms")),
    ("producer.override.client.id", To("sink.properties.client.id")),
    ("producer.override.acks", Only(&["all", "-1"], "exactly-once delivery needs `all`")),
    ("producer.override.enable.idempotence", Only(&["true"], "exactly-once delivery needs `true`")),
    ("producer.override.max.request.size", Ignored("the topic's `max.message.bytes` is used")),
    ("producer.override.batch.size", TUNING),
    ("producer.override.buffer.memory", TUNING),
    ("producer.override.retries", RETRIES),
    ("producer.override.delivery.timeout.ms", RETRIES),
    ("producer.override.request.timeout.ms", TUNING),
    ("producer.override.max.in.flight.requests.per.connection", TUNING),
    ("producer.override.*", CLIENT),
    ("consumer.override.bootstrap.servers", To("source.brokers")),
    (
        "consumer.override.auto.offset.reset",
        Choice(
            "source.start",
            &[("earliest", "earliest"), ("none", "stored")],
            "`latest` would skip the records that the connector has not read yet. Replace this key with \
             `source.start=group_offsets` and `source.group_id=connect-NAME` to continue, or with `source.start=latest` for a new connector",
        ),
    ),
    (
        "consumer.override.group.id",
        Refused(
            "to continue from this group's offsets, set `source.group_id` to it, and `source.start=group_offsets`",
        ),
    ),
    (
        "consumer.override.isolation.level",
        Only(&["read_committed"], "aborted records are never read"),
    ),
    ("consumer.override.client.id", To("source.properties.client.id")),
    ("consumer.override.client.rack", To("source.properties.client.rack")),
    ("consumer.override.max.poll.*", TUNING),
    ("consumer.override.fetch.*", TUNING),
    ("consumer.override.max.partition.fetch.bytes", TUNING),
    ("consumer.override.session.timeout.ms", TUNING),
    ("consumer.override.heartbeat.interval.ms", TUNING),
    ("consumer.override.request.timeout.ms", TUNING),
    ("consumer.override.partition.assignment.strategy", TUNING),
    ("consumer.override.*", CLIENT),
    ("admin.override.*", CLIENT),
];
