//! Records what a test wrote, to compare it with what arrived.

use std::collections::BTreeMap;

use crate::Message;

#[derive(Clone, Default)]
pub struct Ledger {
    by_key: BTreeMap<String, Vec<String>>,
    count: usize,
}

impl Ledger {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Generates a unique value, and expects it to arrive under `key`.
    pub fn next(&mut self, key: &str) -> String {
        let value = format!("{key}#{}", self.count);
        self.expect(key, &value);
        value
    }

    pub fn expect(&mut self, key: &str, value: &str) {
        self.by_key.entry(key.to_owned()).or_default().push(value.to_owned());
        self.count += 1;
    }

    /// Asserts that no record is lost, duplicated or unexpected, and that each key's records are in
    /// order and in one partition.
    #[track_caller]
    pub fn assert_matches(&self, messages: &[Message]) {
        self.compare(messages.iter().map(|message| (&*message.key, &*message.value)));
        let mut partitions = BTreeMap::new();
        for Message { key, partition, .. } in messages {
            assert_eq!(
                *partitions.entry(key).or_insert(partition),
                partition,
                "the partitions of the key {key}"
            );
        }
    }

    /// Like [`assert_matches`](Self::assert_matches), for values from [`next`](Self::next) that
    /// arrived without their keys.
    #[track_caller]
    pub fn assert_values(&self, values: &[String]) {
        self.compare(values.iter().map(|value| (value.split('#').next().unwrap(), &**value)));
    }

    #[track_caller]
    fn compare<'a>(&self, records: impl Iterator<Item = (&'a str, &'a str)>) {
        let mut arrived = BTreeMap::<&str, Vec<&str>>::new();
        records.for_each(|(key, value)| arrived.entry(key).or_default().push(value));
        for (key, written) in &self.by_key {
            let arrived = arrived.remove(key.as_str()).unwrap_or_default();
            for index in 0..written.len().max(arrived.len()) {
                let (got, wanted) =
                    (arrived.get(index).copied(), written.get(index).map(|value| &**value));
                assert_eq!(got, wanted, "record {index} of the key {key}: arrived, written");
            }
        }
        assert!(arrived.is_empty(), "keys that were never written: {:?}", arrived.keys());
    }
}
