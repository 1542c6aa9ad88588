//! What the log says of each key that was written since the last snapshot. No I/O.

use std::collections::BTreeMap;

use shardgate_api::{Entry, EntryFilter, Interest};

const BLOCK_CELLS: u64 = 64;

/// What a cell holds: one of these two, or the [`fingerprint`] of its newest value's offset.
const UNCHANGED: u32 = 0;
const DELETED: u32 = 1;

/// The entries that a load keeps in memory are kept here too. The others are the transforms' state,
/// of all tasks together. Their keys end in small numbers, so four bytes are enough for each, and their
/// values are read from the log a second time.
pub(super) struct Changes {
    filter: Option<EntryFilter>,
    values: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    /// By the key before its number, and then by the number's block.
    cells: BTreeMap<Vec<u8>, BTreeMap<u64, Box<[u32; BLOCK_CELLS as usize]>>>,
    /// The offset of the first value that went into `cells`.
    first_cell_offset: Option<i64>,
    /// Whether another program has written to the log.
    pub has_foreign: bool,
}

/// Two offsets of one key with the same fingerprint put an older value in front of the newest, which is harmless.
fn fingerprint(offset: i64) -> u32 {
    (offset % i64::from(u32::MAX - 1)) as u32 + 2
}

impl Changes {
    pub(super) fn new(filter: Option<EntryFilter>) -> Self {
        let (values, cells) = (BTreeMap::new(), BTreeMap::new());
        Self { filter, values, cells, first_cell_offset: None, has_foreign: false }
    }

    /// Whether a load needs to know only that such an entry exists.
    pub(super) fn is_foreign(&self, key: &[u8], value: Option<&[u8]>) -> bool {
        self.filter.is_some_and(|filter| filter(key, value) == Interest::Presence)
    }

    pub(super) fn add(&mut self, offset: i64, Entry { key, value, .. }: Entry) {
        if self.is_foreign(&key, value.as_deref()) {
            self.has_foreign = true;
        } else if let Some((prefix, number)) = self.as_cell(&key) {
            let blocks = match self.cells.get_mut(prefix) {
                Some(blocks) => blocks,
                None => self.cells.entry(prefix.to_vec()).or_default(),
            };
            let block =
                blocks.entry(number / BLOCK_CELLS).or_insert_with(|| Box::new([UNCHANGED; _]));
            block[(number % BLOCK_CELLS) as usize] = value.map_or(DELETED, |_| fingerprint(offset));
            self.first_cell_offset.get_or_insert(offset);
        } else {
            self.values.insert(key, value);
        }
    }

    /// Whether the last snapshot's value of `key` was replaced or deleted.
    pub(super) fn has(&self, key: &[u8]) -> bool {
        self.cell(key).map_or_else(|| self.values.contains_key(key), |cell| cell != UNCHANGED)
    }

    /// The new values that are in memory.
    pub(super) fn values(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.values.iter().filter_map(|(key, value)| Some((&key[..], value.as_deref()?)))
    }

    /// From where the log must be read again for the other new values, if there are any.
    pub(super) fn first_cell_offset(&self) -> Option<i64> {
        self.first_cell_offset
    }

    /// Whether the record at `offset` is one of those other new values.
    pub(super) fn is_newest_of_cell(&self, offset: i64, key: &[u8]) -> bool {
        self.cell(key) == Some(fingerprint(offset))
    }

    fn cell(&self, key: &[u8]) -> Option<u32> {
        let (prefix, number) = self.as_cell(key)?;
        let block = self.cells.get(prefix).and_then(|blocks| blocks.get(&(number / BLOCK_CELLS)));
        Some(block.map_or(UNCHANGED, |block| block[(number % BLOCK_CELLS) as usize]))
    }

    /// Splits a key such as `["state","stream","shard","dedupe",7]` in front of its number.
    fn as_cell<'a>(&self, key: &'a [u8]) -> Option<(&'a [u8], u64)> {
        if self.filter?(key, None) != Interest::None {
            return None;
        }
        let rest = key.strip_suffix(b"]")?;
        let (prefix, digits) =
            rest.split_at(rest.iter().rposition(|byte| !byte.is_ascii_digit())? + 1);
        // With a leading zero, two keys would share a cell.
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
            (0..).zip(log).filter(|(at, (key, _))| changes.is_newest_of_cell(*at, key.as_bytes()));
        assert_eq!(Vec::from_iter(newest.map(|(offset, _)| offset)), [4]);
        assert_eq!(changes.first_cell_offset(), Some(1));
        let keys = ["a,1]", "b", "s,7]", "s,8]", "s,9]", "s,700]", "c"];
        assert_eq!(
            keys.map(|key| changes.has(key.as_bytes())),
            [true, true, true, true, false, false, false]
        );
        assert!(changes.has_foreign);
    }
}
