//! Tracks the keys that were written since the last snapshot. This module does no I/O.

use std::collections::BTreeMap;

use shardgate_api::{Entry, EntryFilter, Interest};

const BLOCK_SLOTS: u64 = 64;

/// A slot holds one of these two constants, or the [`fingerprint`] of its newest value's offset.
const UNCHANGED: u32 = 0;
const DELETED: u32 = 1;

/// The changes since the last snapshot.
///
/// Entries that a load keeps in memory are kept whole, in `values`. The other entries are the
/// transform state of all tasks. Their keys end in small numbers, so each needs only a four-byte
/// slot, and their values are read from the log a second time.
pub(super) struct Changes {
    filter: Option<EntryFilter>,
    values: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    /// Indexed by the part of the key before its number, and then by the number's block.
    slots: BTreeMap<Vec<u8>, BTreeMap<u64, Box<[u32; BLOCK_SLOTS as usize]>>>,
    /// The offset of the first record that was added to `slots`.
    first_slot_offset: Option<i64>,
    /// Whether another program has written to the log.
    pub has_foreign: bool,
}

/// Shortens an offset to four bytes. If two offsets of one key collide, the snapshot holds an older
/// value before the newest one, which is harmless.
fn fingerprint(offset: i64) -> u32 {
    (offset % i64::from(u32::MAX - 1)) as u32 + 2
}

impl Changes {
    pub(super) fn new(filter: Option<EntryFilter>) -> Self {
        let (values, slots) = (BTreeMap::new(), BTreeMap::new());
        Self { filter, values, slots, first_slot_offset: None, has_foreign: false }
    }

    /// Whether another program wrote this record. A load needs to know only that such a record
    /// exists.
    pub(super) fn is_foreign(&self, key: &[u8], value: Option<&[u8]>) -> bool {
        self.filter.is_some_and(|filter| filter(key, value) == Interest::Presence)
    }

    pub(super) fn add(&mut self, offset: i64, Entry { key, value, .. }: Entry) {
        if self.is_foreign(&key, value.as_deref()) {
            self.has_foreign = true;
        } else if let Some((prefix, number)) = self.as_slot(&key) {
            let blocks = match self.slots.get_mut(prefix) {
                Some(blocks) => blocks,
                None => self.slots.entry(prefix.to_vec()).or_default(),
            };
            let block =
                blocks.entry(number / BLOCK_SLOTS).or_insert_with(|| Box::new([UNCHANGED; _]));
            block[(number % BLOCK_SLOTS) as usize] = value.map_or(DELETED, |_| fingerprint(offset));
            self.first_slot_offset.get_or_insert(offset);
        } else {
            self.values.insert(key, value);
        }
    }

    /// Whether the last snapshot's value of `key` was replaced or deleted.
    pub(super) fn has(&self, key: &[u8]) -> bool {
        self.slot(key).map_or_else(|| self.values.contains_key(key), |slot| slot != UNCHANGED)
    }

    /// The new values that are in memory.
    pub(super) fn values(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.values.iter().filter_map(|(key, value)| Some((&key[..], value.as_deref()?)))
    }

    /// The offset from which to read the log again for the values of slots, if any slot has
    /// changed.
    pub(super) fn first_slot_offset(&self) -> Option<i64> {
        self.first_slot_offset
    }

    /// Whether the record at `offset` is the newest value of its slot.
    pub(super) fn is_newest_of_slot(&self, offset: i64, key: &[u8]) -> bool {
        self.slot(key) == Some(fingerprint(offset))
    }

    fn slot(&self, key: &[u8]) -> Option<u32> {
        let (prefix, number) = self.as_slot(key)?;
        let block = self.slots.get(prefix).and_then(|blocks| blocks.get(&(number / BLOCK_SLOTS)));
        Some(block.map_or(UNCHANGED, |block| block[(number % BLOCK_SLOTS) as usize]))
    }

    /// Splits a state key such as `["state","stream","shard","dedupe",7]` into its prefix and
    /// number.
    fn as_slot<'a>(&self, key: &'a [u8]) -> Option<(&'a [u8], u64)> {
        if self.filter?(key, None) != Interest::None {
            return None;
        }
        let rest = key.strip_suffix(b"]")?;
        let (prefix, digits) =
            rest.split_at(rest.iter().rposition(|byte| !byte.is_ascii_digit())? + 1);
        // If a leading zero were allowed, two keys would share a slot.
        let is_plain = digits.len() == 1 || !digits.starts_with(b"0");
        Some((prefix, str::from_utf8(digits).ok().filter(|_| is_plain)?.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(key: &[u8], _: Option<&[u8]>) -> Interest {
        match key[0] {
            b's' => Interest::None,
            b'f' => Interest::Presence,
            _ => Interest::Whole,
        }
    }

    #[test]
    fn only_the_newest_record_of_each_key_counts() {
        let mut changes = Changes::new(Some(filter));
        let log = [
            ("a,1]", Some("old")),
            ("s,7]", Some("old")),
            ("s,8]", Some("deleted")),
            ("a,1]", Some("new")),
            ("s,7]", Some("new")),
            ("s,8]", None),
            ("s,07]", Some("other")),
            ("b", None),
            ("foreign", Some("")),
        ];
        for (offset, (key, value)) in (0..).zip(log) {
            changes.add(offset, Entry::new(key.into(), value.map(Into::into)));
        }
        let values: Vec<_> = changes.values().collect();
        assert_eq!(values, [(&b"a,1]"[..], &b"new"[..]), (b"s,07]", b"other")]);
        let newest =
            (0..).zip(log).filter(|(at, (key, _))| changes.is_newest_of_slot(*at, key.as_bytes()));
        assert_eq!(Vec::from_iter(newest.map(|(offset, _)| offset)), [4]);
        assert_eq!(changes.first_slot_offset(), Some(1));
        let keys = ["a,1]", "b", "s,7]", "s,8]", "s,9]", "s,700]", "c"];
        assert_eq!(
            keys.map(|key| changes.has(key.as_bytes())),
            [true, true, true, true, false, false, false]
        );
        assert!(changes.has_foreign);
    }
}
