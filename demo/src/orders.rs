//! The demo's records, and the check that each arrived once and in order.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use shardgate_kinesis_fake::aggregate;

use crate::stream::Entry;
use crate::topic::Message;

const CUSTOMERS: usize = 200;

/// The orders that were written for each customer, in order.
#[derive(Default)]
pub(crate) struct Orders {
    by_customer: BTreeMap<String, Vec<String>>,
    count: usize,
}

impl Orders {
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// Makes `count` orders. Each group of ten belongs to one customer, and every second group is a
    /// KPL aggregate.
    pub(crate) fn next_entries(&mut self, count: usize) -> Vec<Entry> {
        let mut entries = Vec::new();
        for ten in 0..count / 10 {
            let customer = format!("customer-{}", fastrand::usize(..CUSTOMERS));
            let orders: Vec<_> =
                (0..10).map(|_| (customer.clone(), self.next(&customer))).collect();
            if ten % 2 == 0 {
                entries.push((customer, aggregate(&orders)));
            } else {
                entries.extend(orders.into_iter().map(|(key, order)| (key, order.into_bytes())));
            }
        }
        entries
    }

    fn next(&mut self, customer: &str) -> String {
        self.count += 1;
        let order = format!(r#"{{"order":{},"cents":{}}}"#, self.count, fastrand::u16(..));
        self.by_customer.entry(customer.to_owned()).or_default().push(order.clone());
        order
    }

    pub(crate) fn check(&self, received: &[Message]) -> Result<()> {
        let mut by_customer = BTreeMap::<&str, Vec<&str>>::new();
        for Message { key, value } in received {
            by_customer.entry(key).or_default().push(value);
        }
        ensure!(
            received.len() == self.count,
            "MISMATCH: {} orders were written, {} arrived",
            self.count,
            received.len()
        );
        for (customer, written) in &self.by_customer {
            let is_same =
                by_customer.get(customer.as_str()).is_some_and(|arrived| arrived == written);
            ensure!(is_same, "MISMATCH: the orders of {customer} differ from those written");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_a_repeat_and_a_swap_are_each_a_mismatch() {
        let mut orders = Orders::default();
        let written = [orders.next("a"), orders.next("a")];
        let matches = |indexes: &[usize]| {
            let message =
                |&index: &usize| Message { key: "a".into(), value: written[index].clone() };
            orders.check(&indexes.iter().map(message).collect::<Vec<_>>()).is_ok()
        };
        assert!(matches(&[0, 1]));
        assert!(!matches(&[0]) && !matches(&[0, 1, 1]) && !matches(&[0, 0]) && !matches(&[1, 0]));
    }
}
