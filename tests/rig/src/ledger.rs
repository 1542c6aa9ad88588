//! What was written, to compare with what arrived.

use std::collections::BTreeMap;

use crate::Message;

#[derive(Default)]
pub struct Ledger {
    by_key: BTreeMap<String, Vec<String>>,
    count: usize,
}

impl Ledger {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Makes up a value that no other record has, and expects it under `key`.
    pub fn next(&mut self, key: &str) -> String {
        let value = format!("{key}#{}", self.count);
        self.expect(key, &value);
        value
    }

    pub fn expect(&mut self, key: &str, value: &str) {
        self.by_key.entry(key.to_owned()).or_default().push(value.to_owned());
        self.count += 1;
    }

    /// Nothing is lost, repeated, foreign, in two partitions or out of order within its key.
    #[track_caller]
    pub fn assert_matches(&self, messages: &[Message]) {
        let mut arrived = BTreeMap::<&str, Vec<&Message>>::new();
        for message in messages {
            arrived.entry(&message.key).or_default().push(message);
        }
        for (key, written) in &self.by_key {
            let arrived = arrived.remove(key.as_str()).unwrap_or_default();
            for index in 0..written.len().max(arrived.len()) {
                let got = arrived.get(index).map(|message| &message.value);
                assert_eq!(
                    got,
                    written.get(index),
                    "record {index} of the key {key}: arrived, written"
                );
                assert_eq!(
                    arrived[index].partition, arrived[0].partition,
                    "the partitions of the key {key}"
                );
            }
        }
        assert!(arrived.is_empty(), "keys that were never written: {:?}", arrived.keys());
    }
}
