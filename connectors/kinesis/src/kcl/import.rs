//! Reads a KCL lease table.
//!
//! The KCL deletes a shard's lease once its children have begun, and creates a child's lease only
//! when the child is due. So a shard without a lease has ended if a descendant has begun, and is
//! unread if an ancestor has a lease. An application that starts AT_TIMESTAMP creates leases for
//! the shards that were open at that time, and never reads their ancestors. Any other shard without
//! a lease is an error: the scan is partial, or the table belongs to another stream.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use shardgate_api::{ImportedOffsets, Offset, Place, Split, Timestamp};

use super::{LEASE, PAST_ALL, identity_parts};

struct Lease<'a> {
    item: &'a Value,
    /// The stream's account and name, in a multi-stream table.
    stream: Option<[&'a str; 2]>,
    shard: &'a str,
    checkpoint: &'a str,
}

impl<'a> Lease<'a> {
    fn parse(item: &'a Value) -> Result<Self, String> {
        let key = item["leaseKey"]["S"]
            .as_str()
            .ok_or("an item has no `leaseKey`, so this is no lease table")?;
        let checkpoint = item["checkpoint"]["S"]
            .as_str()
            .ok_or_else(|| format!("the lease {key:?} has no `checkpoint`"))?;
        match key.split(':').collect::<Vec<_>>()[..] {
            [shard] => Ok(Self { item, stream: None, shard, checkpoint }),
            [account, name, _, shard] => {
                Ok(Self { item, stream: Some([account, name]), shard, checkpoint })
            }
            _ => Err(format!(
                "the lease key {key:?} is neither SHARD nor ACCOUNT:STREAM:EPOCH:SHARD"
            )),
        }
    }

    /// Whether the lease has the hash range and the parents of `split`. Shard ids repeat across
    /// streams, but rarely with the same range and parents.
    fn fits(&self, split: &Split) -> bool {
        let bounds = split
            .range
            .iter()
            .flat_map(|range| [("startingHashKey", range.start()), ("endingHashKey", range.end())]);
        let mut parents = self.item["parentShardId"]["SS"].as_array().into_iter().flatten();
        bounds.into_iter().all(|(name, bound)| {
            self.item[name]["S"].as_str().is_none_or(|given| given == bound.to_string())
        }) && parents.all(|parent| split.parents.iter().any(|known| *parent == **known))
    }

    fn position(&self) -> Result<Value, String> {
        let part =
            self.item["checkpointSubSequenceNumber"]["N"].as_str().map_or(Ok(0), str::parse::<u64>);
        match part {
            _ if self.checkpoint.is_empty()
                || !self.checkpoint.bytes().all(|byte| byte.is_ascii_digit()) =>
            {
                Err(format!(
                    "the checkpoint of {} is neither a sequence number nor a sentinel",
                    self.shard
                ))
            }
            Ok(PAST_ALL..) => Ok(json!({ "sequence_number": self.checkpoint })),
            Ok(part) => {
                Ok(json!({ "sequence_number": self.checkpoint, "sub_sequence_number": part }))
            }
            Err(_) => Err(format!("the sub-sequence number of {} is no whole number", self.shard)),
        }
    }
}

/// Reads a lease table. If `is_narrowed`, leases of streams that are not in `listing` are ignored.
pub(super) fn read(
    file: &Value,
    listing: &[Split],
    is_narrowed: bool,
    start: Option<Timestamp>,
    now: Timestamp,
) -> Result<ImportedOffsets, String> {
    let items = file["Items"]
        .as_array()
        .ok_or("expected what `aws dynamodb scan` prints, with a list of `Items`")?;
    if ["NextToken", "LastEvaluatedKey"].iter().any(|key| !file[key].is_null()) {
        return Err("this is only a page of the table. Scan it without --max-items, --limit and --no-paginate".into());
    }
    let streams: BTreeSet<&str> = listing.iter().map(|split| &*split.id.stream).collect();
    let mut by_stream = BTreeMap::<&str, BTreeMap<&str, Lease<'_>>>::new();
    // KCL 3.5 keeps its leader lock, its workers' metrics and its migration state in the same table.
    for item in items.iter().filter(|item| {
        item["entityType"]["S"].as_str().is_none_or(|kind| kind.eq_ignore_ascii_case(LEASE))
    }) {
        let lease = Lease::parse(item)?;
        let is_meant = |identity: &&&str| {
            lease.stream.is_none_or(|named| identity_parts(identity)[..2] == named)
        };
        let stream = match (&streams.iter().filter(is_meant).collect::<Vec<_>>()[..], lease.stream)
        {
            ([only], _) => **only,
            ([], Some(_)) if is_narrowed => continue,
            ([], Some([account, name])) => {
                return Err(format!(
                    "it has leases of the stream {name:?} in the account {account:?}, which the pipeline does not read. \
                     To take those of one stream, name that with --stream"
                ));
            }
            _ => {
                return Err(
                    "the pipeline has several streams that it could be of. Name one with --stream"
                        .into(),
                );
            }
        };
        if let Some(first) = by_stream.entry(stream).or_default().insert(lease.shard, lease) {
            return Err(format!("{:?} has two leases", first.shard));
        }
    }
    if by_stream.is_empty() {
        return Err("it has no lease of the pipeline's streams".into());
    }
    let mut import = ImportedOffsets::default();
    for stream in streams {
        let Some(leases) = by_stream.get(stream) else {
            import.warnings.push(format!(
                "the table has no lease of {stream}, whose offsets stay as they are"
            ));
            continue;
        };
        let shards = listing
            .iter()
            .filter(|split| *split.id.stream == *stream)
            .map(|split| (&*split.id.name, split))
            .collect();
        read_stream(&shards, leases, start, now, &mut import)
            .map_err(|why| format!("for {stream}, {why}"))?;
    }
    Ok(import)
}

fn read_stream(
    shards: &BTreeMap<&str, &Split>,
    leases: &BTreeMap<&str, Lease<'_>>,
    start: Option<Timestamp>,
    now: Timestamp,
    import: &mut ImportedOffsets,
) -> Result<(), String> {
    let at = |time: Timestamp| json!({ "timestamp": Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time) });
    let has = |sentinel: &str| leases.values().any(|lease| lease.checkpoint == sentinel);
    for (name, lease) in leases {
        match shards.get(name) {
            Some(split) if lease.fits(split) => {}
            Some(_) => {
                return Err(format!(
                    "the lease of {name} has other hash keys or parents than that shard, so the table is another stream's"
                ));
            }
            // Shard ids increase, so only a shard with a lower id than the newest can have expired.
            None if lease.checkpoint == "SHARD_END"
                && name.starts_with("shardId-")
                && shards.keys().next_back() > Some(name) => {}
            None => {
                return Err(format!(
                    "there is no shard {name:?}. The table is another stream's, or the shard has expired unfinished"
                ));
            }
        }
    }
    let begun = leases
        .values()
        .filter(|lease| !["TRIM_HORIZON", "AT_TIMESTAMP"].contains(&lease.checkpoint));
    let parents = |name: &str| {
        shards
            .get(name)
            .into_iter()
            .flat_map(|split| &split.parents)
            .map(|parent| &**parent)
            .collect()
    };
    let ended = reach(begun.map(|lease| lease.shard), parents);
    let at_timestamp = leases.values().filter(|lease| lease.checkpoint == "AT_TIMESTAMP");
    let closed_before_start = reach(at_timestamp.map(|lease| lease.shard), parents);
    let mut children = BTreeMap::<&str, Vec<&str>>::new();
    for (name, split) in shards {
        split.parents.iter().for_each(|parent| children.entry(parent).or_default().push(name));
    }
    let unread =
        reach(leases.keys().copied(), |name| children.get(name).cloned().unwrap_or_default());
    for (name, split) in shards {
        let place = match leases.get(name).map(|lease| (lease.checkpoint, lease)) {
            None if ended.contains(name) => Place::End,
            None if unread.contains(name) => Place::Start,
            None if closed_before_start.contains(name) => Place::End,
            None => {
                return Err(format!(
                    "{name} has no lease, nor has an ancestor, and no descendant has begun. The scan is incomplete, or of another stream's table"
                ));
            }
            Some(("SHARD_END", _)) => Place::End,
            Some(("TRIM_HORIZON", _)) if has("AT_TIMESTAMP") && split.parents.is_empty() => {
                return Err("some shards start at AT_TIMESTAMP and others at TRIM_HORIZON. Let the application checkpoint them first".into());
            }
            Some(("TRIM_HORIZON" | "AT_TIMESTAMP", _)) => Place::Start,
            Some(("LATEST", _)) => Place::At(at(start.unwrap_or(now))),
            Some((_, lease)) => Place::At(lease.position()?),
        };
        import.offsets.push(Offset { split: split.id.clone(), place });
        if has_pending(leases.get(name)) {
            import.warnings.push(format!("{name} has a pending checkpoint, which is not imported: it is read from its last real one"));
        }
    }
    if has("AT_TIMESTAMP") {
        let start = start.ok_or("some leases are at AT_TIMESTAMP, and the table lacks the time. Give the application's with --start-time")?;
        import
            .starts
            .extend(shards.values().next().map(|split| (split.id.stream.to_string(), at(start))));
    }
    if has("LATEST") && start.is_none() {
        import.warnings.push(
            "some leases are at LATEST, so those shards are read from now on. To miss nothing since the application stopped, give that time with --start-time".into(),
        );
    }
    Ok(())
}

fn has_pending(lease: Option<&Lease<'_>>) -> bool {
    lease.is_some_and(|lease| {
        lease.item["pendingCheckpoint"]["S"].as_str().is_some_and(|pending| !pending.is_empty())
    })
}

/// All shards that are reachable from `from` in one or more steps of `next`.
fn reach<'a>(
    from: impl Iterator<Item = &'a str>,
    next: impl Fn(&str) -> Vec<&'a str>,
) -> BTreeSet<&'a str> {
    let (mut open, mut reached): (Vec<_>, _) = (from.collect(), BTreeSet::new());
    while let Some(name) = open.pop() {
        open.extend(next(name).into_iter().filter(|other| reached.insert(*other)));
    }
    reached
}
