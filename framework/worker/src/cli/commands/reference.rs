//! Generates the reference page, `docs/reference.md`, for `shardgate list --markdown`.
//!
//! The page has a section for each file and each type. A block of keys that occurs more than once,
//! such as Kafka's `auth`, gets a section of its own, and every key that takes it links there.

use serde_json::Value;

use super::list::{Entry, block_of, description, keys, rows};

const INTRODUCTION: &str = "# Reference\n\n\
    This page lists every key of the pipeline file and the worker file. \
    `shardgate list --markdown` generates it from the structs that parse those files.\n\
    [Configuration](configuration.md) explains how to write values. \
    In a key's name, a dot stands for nesting, and `[]` stands for the items of a list.";

/// The title and the introduction for a shared block that Shardgate itself defines.
struct KnownBlock {
    key: &'static str,
    /// Whether this applies only to a key of a Kafka connection.
    is_kafka: bool,
    title: &'static str,
    introduction: &'static str,
}

const KNOWN_BLOCKS: [KnownBlock; 6] = [
    KnownBlock {
        key: "tls",
        is_kafka: true,
        title: "Kafka `tls`",
        introduction: "Encrypts the connections to the brokers. Write `tls: true` to trust the \
            system's certificates, or a map of the keys below for a private CA or mutual TLS.",
    },
    KnownBlock {
        key: "auth",
        is_kafka: true,
        title: "Kafka `auth`",
        introduction: "Authenticates to the brokers with SASL. `type` selects the mechanism, and \
            each other key applies only to the mechanisms that its description names.",
    },
    KnownBlock {
        key: "properties",
        is_kafka: true,
        title: "Kafka `properties`",
        introduction: "A map of \
            [librdkafka properties](https://github.com/confluentinc/librdkafka/blob/master/CONFIGURATION.md), \
            such as `compression.type` or `linger.ms`. Here a dot is part of the property's name \
            and does not stand for nesting.\n\
            A property is refused if librdkafka does not accept it, if `tls` or `auth` already \
            sets it, or if it would break a guarantee, as `acks: 1` or `transactional.id` would.",
    },
    KnownBlock {
        key: "assume_role",
        is_kafka: false,
        title: "AWS credentials and `assume_role`",
        introduction: "AWS credentials have no keys in these files. They come from the AWS \
            credential chain: the environment, profiles, web identity, the container's role or \
            the instance's role.\n\
            With `assume_role`, those credentials are used only to assume the given role. The role \
            is assumed again before its credentials expire. [Security](security.md) has the details.",
    },
    KnownBlock {
        key: "registry",
        is_kafka: false,
        title: "Schema `registry`",
        introduction: "The connection to a schema registry that has Confluent's REST API.",
    },
    KnownBlock {
        key: "references",
        is_kafka: false,
        title: "Schema `references`",
        introduction: "A list of the other schemas that a schema refers to. Each item has the keys \
            below.",
    },
];

/// A nested block of keys, with the number of keys that take it.
struct Block<'a> {
    fingerprint: String,
    title: String,
    introduction: String,
    schema: &'a Value,
    uses: usize,
}

pub(super) fn page(entries: &[Entry]) -> String {
    let mut blocks = Vec::new();
    for (_, _, schema) in entries {
        collect_blocks(schema, &mut blocks);
    }
    blocks.retain(|block| block.uses > 1);

    let mut page = INTRODUCTION.to_owned();
    if !blocks.is_empty() {
        page += "\n\nThese blocks occur in several places. Each is explained once, at the end of \
            this page:\n";
        page.extend(blocks.iter().map(|block| format!("\n- {}", link(&block.title))));
    }
    for (role, name, schema) in entries {
        page += &section(&format!("`{name}` {role}"), &description(schema), schema, &blocks);
    }
    for block in &blocks {
        page += &section(&block.title, &block.introduction, block.schema, &blocks);
    }
    page
}

/// Adds the blocks below `parent` to `blocks`. The inside of a block is visited only once, so a
/// block that occurs only within one shared block does not count as shared.
fn collect_blocks<'a>(parent: &'a Value, blocks: &mut Vec<Block<'a>>) {
    for (key, key_schema, _) in keys(parent) {
        let Some(fingerprint) = fingerprint(parent, key, key_schema) else { continue };
        if let Some(block) = blocks.iter_mut().find(|block| block.fingerprint == fingerprint) {
            block.uses += 1;
            continue;
        }
        let (schema, _) = block_of(key_schema);
        let is_free = |title: &str| blocks.iter().all(|block| block.title != title);
        let known = KNOWN_BLOCKS.iter().find(|known| {
            known.key == key
                && (!known.is_kafka || is_kafka_connection(parent))
                && is_free(known.title)
        });
        let (title, introduction) = match known {
            Some(known) => (known.title.to_owned(), known.introduction.to_owned()),
            None => {
                let numbered = (2..).map(|number| format!("`{key}` block {number}"));
                let mut titles = [format!("`{key}` block")].into_iter().chain(numbered);
                (titles.find(|title| is_free(title)).unwrap_or_default(), description(schema))
            }
        };
        blocks.push(Block { fingerprint, title, introduction, schema, uses: 1 });
        collect_blocks(schema, blocks);
    }
}

/// Identifies the block that `key` takes, or returns `None` if the key takes a plain value.
///
/// Schemas are inlined and have no names, so two blocks are the same if their keys and those keys'
/// descriptions are.
fn fingerprint(parent: &Value, key: &str, schema: &Value) -> Option<String> {
    // Kafka's `properties` is a free-form map, so it has no keys to compare.
    if key == "properties" && is_kafka_connection(parent) {
        return Some(key.to_owned());
    }
    let keys = keys(block_of(schema).0);
    let lines = keys.iter().map(|(key, schema, _)| format!("{key}: {}\n", description(schema)));
    (!keys.is_empty()).then(|| lines.collect())
}

fn is_kafka_connection(schema: &Value) -> bool {
    keys(schema).iter().any(|(key, ..)| *key == "brokers")
}

fn section(title: &str, introduction: &str, schema: &Value, shared: &[Block<'_>]) -> String {
    let link_to_block = |parent: &Value, key: &str, schema: &Value| {
        let fingerprint = fingerprint(parent, key, schema)?;
        let block = shared.iter().find(|block| block.fingerprint == fingerprint)?;
        Some(link(&block.title))
    };
    let rows = rows("", schema, &link_to_block);
    let mut text = format!("\n\n## {title}\n\n{introduction}");
    if !rows.is_empty() {
        text += "\n\n| Key | Meaning |\n|---|---|";
    }
    for (key, meaning) in rows {
        text += &format!("\n| `{key}` | {} |", meaning.replace('|', "\\|"));
    }
    text
}

/// A Markdown link to the section with this title, using GitHub's rules for anchors.
fn link(title: &str) -> String {
    format!("[{title}](#{})", title.replace('`', "").replace(' ', "-").to_lowercase())
}
