//! Gives each record of a split its [`Identity`], for a sink that needs that. No I/O; time is passed in.
//!
//! An id is a hash of the record's cause and of its number among the outputs of that cause. A cause is a
//! record of the source, or a timer. Destinations store ids, so the hash is part of the stored format.
//!
//! A version is a hybrid logical clock: the source's timestamp in the upper bits, and at least one more
//! than the split's previous version. The checkpoint keeps the last one, and a split begins after its
//! parents'. So a recovery finds the same versions, and timestamps that run backwards reorder nothing.

use sha2::{Digest, Sha256};
use shardgate_api::{Identity, Record, RecordId, SplitId};

use crate::transform::output::Output;

/// The bits below the milliseconds.
const COUNTER_BITS: u32 = 20;

/// A timestamp that is further ahead than this is taken for a mistake. It would move the clock for good.
const MAX_MILLIS_AHEAD: i64 = 24 * 3600 * 1000;

pub(crate) struct Identifier {
    /// Has hashed the pipeline and the split.
    prefix: Sha256,
    /// The last version that was given out.
    pub version: u64,
    is_replay: bool,
}

/// A record of the source, a dead letter or a timer.
pub(crate) struct Cause {
    hash: Sha256,
    /// The least version for its first output.
    version: u64,
}

/// Each part is preceded by its length, so that no two lists of parts are the same bytes.
fn hashed(mut hash: Sha256, parts: &[Option<&[u8]>]) -> Sha256 {
    for part in parts {
        hash.update(part.map_or(u64::MAX, |bytes| bytes.len() as u64).to_be_bytes());
        hash.update(part.unwrap_or_default());
    }
    hash
}

impl Identifier {
    /// `version` is the last one of the split's checkpoint, or else the highest of its parents'.
    pub(crate) fn new(pipeline: &str, split: &SplitId, version: u64) -> Self {
        let names = [pipeline, &split.stream, &split.name].map(|name| Some(name.as_bytes()));
        Self { prefix: hashed(Sha256::new(), &names), version, is_replay: false }
    }

    /// The outputs of a dead letter get the version that it had, so they replace nothing newer.
    pub(crate) fn for_replay(pipeline: &str, split: &SplitId) -> Self {
        let own = Self::new(pipeline, split, 0);
        Self { prefix: hashed(own.prefix, &[Some(b"replay")]), version: 0, is_replay: true }
    }

    /// The contents count too, because a file or a topic can be replaced by one with the same offsets.
    pub(crate) fn record(&self, record: &Record, now: i64) -> Cause {
        let (part, letter) = (record.origin.part.map(u32::to_be_bytes), record.identity.as_deref());
        let letter_id = letter.map(|letter| letter.id.0.to_be_bytes());
        let place = [
            Some(&*record.origin.offset),
            part.as_ref().map(|part| &part[..]),
            letter_id.as_ref().map(|id| &id[..]),
        ];
        let hash = hashed(
            hashed(self.prefix.clone(), &place),
            &[record.key.as_deref(), record.value.as_deref()],
        );
        let millis = record.timestamp.unwrap_or(now);
        let millis = if millis > now.saturating_add(MAX_MILLIS_AHEAD) { 0 } else { millis.max(0) };
        Cause {
            hash,
            version: letter.map_or(millis.unsigned_abs() << COUNTER_BITS, |letter| letter.version),
        }
    }

    /// The time at which a timer was due tells two batches with the same contents apart.
    pub(crate) fn timer(&self, due: i64, key: &[u8]) -> Cause {
        Cause {
            hash: hashed(self.prefix.clone(), &[None, Some(&due.to_be_bytes()), Some(key)]),
            version: 0,
        }
    }

    /// Identifies what `output` has gained through `cause`: its records from the index `records` on, and
    /// its dead letters from `letters` on. A record that comes out of a transform's state must already
    /// have some identity, as a mark.
    pub(crate) fn assign(
        &mut self,
        cause: &Cause,
        output: &mut Output,
        (records, letters): (usize, usize),
    ) {
        let mut identity = |kind: &[u8], number: usize, contents: [Option<&[u8]>; 2]| {
            let hash = hashed(
                hashed(cause.hash.clone(), &[Some(kind), Some(&(number as u64).to_be_bytes())]),
                &contents,
            );
            let id = hash.finalize().first_chunk().copied().map_or(0, u128::from_be_bytes);
            self.version = if self.is_replay && cause.version > 0 {
                cause.version
            } else {
                cause.version.max(self.version + 1)
            };
            Some(Box::new(Identity::new(RecordId(id), self.version)))
        };
        for (number, letter) in output.letters[letters..].iter_mut().enumerate() {
            letter.original.record.identity = identity(b"letter", number, [None; 2]);
        }
        // What comes out of state can differ after a recovery, and must not shift the other records' numbers.
        let (mut from_state, mut plain) = (0, 0);
        for (index, record) in output.records.iter_mut().enumerate().skip(records) {
            record.identity = if record.identity.is_some() {
                from_state += 1;
                identity(b"state", from_state, [record.key.as_deref(), record.value.as_deref()])
            } else {
                plain += 1;
                identity(b"record", plain, [None; 2])
            };
            if let Some(original) = output.originals.get_mut(index) {
                original.record.identity.clone_from(&record.identity);
            }
            output.bytes += size_of::<Identity>();
        }
    }
}

/// The form in a dead letter.
pub(crate) fn to_text(identity: &Identity) -> String {
    format!("{}:{}", identity.id, identity.version)
}

pub(crate) fn from_text(text: &str) -> Option<Box<Identity>> {
    let (id, version) = text.split_once(':')?;
    let version = version.parse::<i64>().ok()?.try_into().ok()?;
    Some(Box::new(Identity::new(RecordId(u128::from_str_radix(id, 16).ok()?), version)))
}

#[cfg(test)]
mod tests {
    use shardgate_api::Origin;

    use super::*;

    const NOW: i64 = 1_769_846_400_000;

    fn identify(
        identifier: &mut Identifier,
        offset: &'static str,
        timestamp: i64,
        outputs: usize,
    ) -> Vec<Identity> {
        let mut record = Record::new(None, Some("same".into()));
        (record.origin, record.timestamp) = (Origin::new(offset.into(), None), Some(timestamp));
        let mut output = Output::untouched(vec![record.clone(); outputs], 0);
        identifier.assign(&identifier.record(&record, NOW), &mut output, (0, 0));
        output.records.iter().map(|record| record.require_identity().unwrap()).collect()
    }

    #[test]
    fn a_recovery_finds_the_same_identities_and_versions_rise_whatever_the_timestamps_do() {
        let split = SplitId::new("stream", "0");
        let mut first = Identifier::new("orders", &split, 0);
        let mut all = identify(&mut first, "1", NOW, 2);
        let mut recovered = Identifier::new("orders", &split, first.version);
        for (offset, timestamp) in [("2", NOW - 5000), ("3", i64::MAX), ("4", -1), ("5", NOW + 1)] {
            all.extend(identify(&mut first, offset, timestamp, 1));
            assert_eq!(all.last(), identify(&mut recovered, offset, timestamp, 1).last());
        }
        assert!(
            all.windows(2)
                .all(|pair| pair[0].version < pair[1].version && pair[0].id != pair[1].id)
        );
        assert_eq!(first.version >> COUNTER_BITS, NOW.unsigned_abs() + 1);
    }
}
