//! Gives each record of a split its [`Identity`], for a sink that needs that. No I/O; time is passed in.
//!
//! An id is a hash of the record's cause and of its path. A cause is a record of the source, or a timer. The
//! path says which of the emitted records it is, at each level. So dropping or rejecting one record changes
//! no other's id. Destinations store ids, so the hash is part of the stored format.
//!
//! A version is a hybrid logical clock, with the source's timestamp in the upper bits. Each record of the
//! source moves the clock on by at least one step, whether or not it has any output. Outputs count up within
//! that step. The checkpoint keeps the clock, and a split begins after its parents'. So a later record has a
//! higher version after any recovery, even if timestamps run backwards or timers fire differently.

use sha2::{Digest, Sha256};
use shardgate_api::{Identity, Record, RecordId, SplitId};

/// The bits below the milliseconds.
const COUNTER_BITS: u32 = 20;
const STEP: u64 = 1 << 10;

/// A timestamp counts as at most this far ahead, so that a wrong one does not move the clock for good.
const MAX_MILLIS_AHEAD: i64 = 3600 * 1000;

pub(crate) struct Identifier {
    /// Has hashed the pipeline and the split.
    prefix: Sha256,
    /// Has hashed the current cause too.
    cause: Sha256,
    is_timer: bool,
    path: Vec<Branch>,
    /// The clock.
    pub version: u64,
    before_cause: u64,
    is_replay: bool,
}

/// One of the records that the transforms have emitted for another.
#[derive(Clone, Copy)]
pub(crate) struct Branch {
    /// What comes out of state can differ after a recovery, so those records are numbered apart.
    pub is_from_state: bool,
    pub number: u32,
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
    /// `version` is that of the split's checkpoint, or else the highest of its parents'.
    pub(crate) fn new(pipeline: &str, split: &SplitId, version: u64) -> Self {
        let names = [pipeline, &split.stream, &split.name].map(|name| Some(name.as_bytes()));
        let prefix = hashed(Sha256::new(), &names);
        Self {
            cause: prefix.clone(),
            prefix,
            is_timer: false,
            path: Vec::new(),
            version,
            before_cause: version,
            is_replay: false,
        }
    }

    /// The outputs of a dead letter get the version that it had, so they replace nothing newer.
    pub(crate) fn for_replay(pipeline: &str, split: &SplitId) -> Self {
        let own = Self::new(pipeline, split, 0);
        Self { prefix: hashed(own.prefix.clone(), &[Some(b"replay")]), is_replay: true, ..own }
    }

    /// The contents count too, because a file or a topic can be replaced by one with the same offsets.
    pub(crate) fn begin_record(&mut self, record: &Record, now: i64) {
        let (part, letter) = (record.origin.part.map(u32::to_be_bytes), record.identity.as_deref());
        let letter_id = letter.map(|letter| letter.id.0.to_be_bytes());
        let parts = [
            Some(&*record.origin.offset),
            part.as_ref().map(|part| &part[..]),
            letter_id.as_ref().map(|id| &id[..]),
            record.key.as_deref(),
            record.value.as_deref(),
        ];
        (self.cause, self.is_timer) = (hashed(self.prefix.clone(), &parts), false);
        let millis = record.timestamp.unwrap_or(now).min(now.saturating_add(MAX_MILLIS_AHEAD));
        let by_time = millis.max(0).unsigned_abs() << COUNTER_BITS;
        self.before_cause = self.version;
        self.version = match letter {
            _ if !self.is_replay => by_time.max((self.version + 1).next_multiple_of(STEP)),
            Some(letter) => letter.version,
            None => by_time,
        };
    }

    /// Two batches can have the same contents. The clock tells them apart, or in a replay the last cause.
    pub(crate) fn begin_timer(&mut self, key: &[u8]) {
        let earlier = if self.is_replay { &self.cause } else { &self.prefix };
        self.cause = hashed(earlier.clone(), &[None, Some(&self.version.to_be_bytes()), Some(key)]);
        (self.is_timer, self.before_cause) = (true, self.version);
    }

    /// Called if the current cause has had no effect. It may be tried again.
    pub(crate) fn undo_cause(&mut self) {
        self.version = self.before_cause;
    }

    pub(crate) fn enter(&mut self, branch: Branch) {
        self.path.push(branch);
    }

    pub(crate) fn leave(&mut self) {
        self.path.pop();
    }

    /// The identity of `record`, which is the output or the dead letter at the current path.
    pub(crate) fn identify(&mut self, record: &Record) -> Box<Identity> {
        let mut hash = self.cause.clone();
        for Branch { is_from_state, number } in &self.path {
            hash = hashed(hash, &[Some(&[u8::from(*is_from_state)]), Some(&number.to_be_bytes())]);
        }
        if self.is_timer || self.path.iter().any(|branch| branch.is_from_state) {
            hash = hashed(hash, &[None, record.key.as_deref(), record.value.as_deref()]);
        }
        let id = hash.finalize().first_chunk().copied().map_or(0, u128::from_be_bytes);
        self.version += u64::from(!self.is_replay);
        Box::new(Identity::new(RecordId(id), self.version))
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
        outputs: u32,
    ) -> Vec<Identity> {
        let mut record = Record::new(None, Some("same".into()));
        (record.origin, record.timestamp) = (Origin::new(offset.into(), None), Some(timestamp));
        identifier.begin_record(&record, NOW);
        let output = |number| {
            identifier.enter(Branch { is_from_state: false, number });
            let identity = identifier.identify(&record);
            identifier.leave();
            *identity
        };
        (0..outputs).map(output).collect()
    }

    #[test]
    fn the_hash_stays_as_destinations_have_stored_it() {
        let mut identifier = Identifier::new("orders", &SplitId::new("stream", "0"), 0);
        assert_eq!(
            to_text(&identify(&mut identifier, "1", NOW, 1)[0]),
            "6c893fe83455bd10d07ce453b0e6d9ad:1855818458726400001"
        );
    }

    #[test]
    fn a_version_does_not_depend_on_the_outputs_of_earlier_records() {
        let versions = [0, 5].map(|outputs| {
            let mut identifier = Identifier::new("orders", &SplitId::new("stream", "0"), 0);
            identify(&mut identifier, "1", NOW, outputs);
            identify(&mut identifier, "2", NOW, 1)[0].version
        });
        assert_eq!(versions[0], versions[1]);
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
        assert_eq!(first.version >> COUNTER_BITS, (NOW + MAX_MILLIS_AHEAD).unsigned_abs());
    }
}
