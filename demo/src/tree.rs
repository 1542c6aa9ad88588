//! Draws the shard tree, with each shard's state from the checkpoint topic.

use std::fmt::Write;

use serde_json::Value;

use crate::stream::ShardInfo;
use crate::topic::Message;

pub(crate) fn draw(shards: &[ShardInfo], checkpoints: &[Message]) -> String {
    let mut out =
        format!("{:<32}{:<12}{:>16}   checkpoint\n", "shard", "hash range", "Kinesis records");
    for root in shards.iter().filter(|shard| shard.parents.is_empty()) {
        branch(&mut out, shards, checkpoints, root, ["", ""].map(String::from));
    }
    out
}

/// `indents` holds the indentation of the shard's own line, and that of the lines below it.
fn branch(
    out: &mut String,
    shards: &[ShardInfo],
    checkpoints: &[Message],
    ShardInfo { id, range, records, .. }: &ShardInfo,
    indents: [String; 2],
) {
    let eighths = range.start() >> 125..=range.end() >> 125;
    let range: String =
        (0..8).map(|eighth| if eighths.contains(&eighth) { '█' } else { '·' }).collect();
    let name = format!("{}{id}", indents[0]);
    let _ = writeln!(out, "{name:<32}{range:<12}{records:>16}   {}", describe(id, checkpoints));

    let mut children = shards.iter().filter(|child| child.parents.contains(id)).peekable();
    while let Some(child) = children.next() {
        let marks =
            if children.peek().is_some() { ["├─ ", "│  "] } else { ["└─ ", "   "] };
        let below = marks.map(|mark| format!("{}{mark}", indents[1]));
        if child.parents[0] == *id {
            branch(out, shards, checkpoints, child, below);
        } else {
            let _ = writeln!(out, "{}{} (merged; see above)", below[0], child.id);
        }
    }
}

fn describe(shard: &str, checkpoints: &[Message]) -> String {
    let newest = checkpoints.iter().rfind(|message| message.key.contains(shard));
    let checkpoint: Value =
        newest.and_then(|message| serde_json::from_str(&message.value).ok()).unwrap_or_default();
    match checkpoint["position"]["sequence_number"].as_str() {
        Some(number) => {
            format!("after …{}", number.get(number.len().saturating_sub(8)..).unwrap_or(number))
        }
        None => checkpoint["stage"].as_str().unwrap_or("none").to_owned(),
    }
}
