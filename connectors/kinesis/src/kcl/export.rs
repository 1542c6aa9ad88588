//! Writes a KCL lease table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};
use shardgate_api::{ExportedSplit, Place};

use super::{LEASE, PAST_ALL, identity_parts};

/// Returns the lease table, and warnings about settings that the KCL application needs.
pub(super) fn write(all: &[ExportedSplit], epoch: Option<u64>) -> (Value, Vec<String>) {
    let has_several = all.iter().any(|each| each.split.stream != all[0].split.stream);
    let (mut items, mut warnings) = (Vec::new(), BTreeSet::new());
    let mut children = BTreeMap::<_, Vec<&Arc<str>>>::new();
    for ExportedSplit { split, parents, .. } in all {
        parents.iter().for_each(|parent| {
            children.entry((&split.stream, parent)).or_default().push(&split.name)
        });
    }
    for ExportedSplit { split, parents, range, place } in all {
        let position = match place {
            Place::At(position) => position,
            Place::Start | Place::End => &Value::Null,
        };
        let (checkpoint, part) = match (
            position["sequence_number"].as_str(),
            position["timestamp"].as_str(),
        ) {
            _ if *place == Place::End => ("SHARD_END", 0),
            (Some(number), _) => {
                (number, position["sub_sequence_number"].as_u64().unwrap_or(PAST_ALL))
            }
            (None, Some(time)) => {
                warnings.insert(format!("some leases of {} are at AT_TIMESTAMP: the application's initial position must be {time}", split.stream));
                ("AT_TIMESTAMP", 0)
            }
            (None, None) => ("TRIM_HORIZON", 0),
        };
        let mut item = json!({
            "leaseKey": { "S": split.name },
            "entityType": { "S": LEASE },
            "checkpoint": { "S": checkpoint },
            "checkpointSubSequenceNumber": { "N": part.to_string() },
            "leaseCounter": { "N": "0" },
            "ownerSwitchesSinceCheckpoint": { "N": "0" },
        });
        // DynamoDB does not accept an empty set.
        if !parents.is_empty() {
            item["parentShardId"] = json!({ "SS": parents });
        }
        if let Some(children) =
            children.get(&(&split.stream, &split.name)).filter(|_| checkpoint == "SHARD_END")
        {
            item["childShardIds"] = json!({ "SS": children });
        }
        if let Some(range) = range {
            item["startingHashKey"] = json!({ "S": range.start().to_string() });
            item["endingHashKey"] = json!({ "S": range.end().to_string() });
        }
        if has_several || epoch.is_some() {
            let [account, name, created] = identity_parts(&split.stream);
            let stream = format!(
                "{account}:{name}:{}",
                epoch.map_or(created.into(), |epoch| epoch.to_string())
            );
            item["leaseKey"] = json!({ "S": format!("{stream}:{}", split.name) });
            (item["streamName"], item["shardId"]) =
                (json!({ "S": stream }), json!({ "S": split.name }));
        }
        items.push(item);
    }
    (
        json!({ "Count": items.len(), "ScannedCount": items.len(), "Items": items }),
        Vec::from_iter(warnings),
    )
}
