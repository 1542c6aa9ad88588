//! Decides which items go into the next request. No I/O.
//!
//! G2: the items of one key form a chain. Only the first open item of a chain can begin its part of a
//! request, and a chain is in at most one request at a time. So no item is sent before every earlier item
//! of its key is accepted, or is in the same request.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use foldhash::fast::RandomState;

use super::{Item, Limits};
use crate::Bytes;

/// G7: a destination can be far larger than its record, so `memory_limit` does not bound these.
const MAX_DESTINATION_BYTES: usize = 4 << 20;

#[derive(Clone, PartialEq)]
enum State {
    Open,
    Accepted,
    Rejected(String),
}

struct Slot {
    state: State,
    bytes: usize,
    destination: usize,
    /// The next item with the same key.
    next: Option<usize>,
    /// The most items in a request with this one. It halves each time that such a request is refused.
    max_items: usize,
}

/// The items of consecutive records, by their indexes.
pub(super) struct Schedule {
    slots: Vec<Slot>,
    /// The destination and the index of each chain's first open item, unless the chain is in flight.
    ready: BTreeSet<(usize, usize)>,
    /// All items before this are accepted, or were reported as rejected.
    settled: usize,
}

/// The items of one request.
pub(super) struct Request {
    /// In ascending order.
    pub items: Vec<usize>,
    pub bytes: usize,
    /// The first item of each chain.
    heads: Vec<usize>,
}

/// How far a write has come.
#[derive(Debug, PartialEq)]
pub(super) enum Standing {
    Open,
    /// All items before this one are accepted, and it is rejected.
    Rejected(usize, String),
    Done,
}

impl Schedule {
    /// Each item is either encoded, or has its record's key and the reason to reject it. Also returns the
    /// payloads. Takes no further item once the destinations are too large.
    pub(super) fn new<P>(
        items: impl Iterator<Item = Result<Item<P>, (Option<Bytes>, String)>>,
    ) -> (Self, Vec<Option<P>>) {
        let mut schedule = Self { slots: Vec::new(), ready: BTreeSet::new(), settled: 0 };
        let (mut payloads, mut heads) = (Vec::new(), Vec::new());
        let mut last_of_key = HashMap::<_, usize, RandomState>::default();
        let mut destinations = HashMap::<_, _, RandomState>::default();
        let (mut last_destination, mut destination_bytes) = (None, 0);
        for (index, item) in items.enumerate() {
            let (state, bytes, key, destination, payload) = match item {
                Ok(Item { payload, bytes, key, destination }) => {
                    (State::Open, bytes, key, destination, Some(payload))
                }
                Err((key, reason)) => (State::Rejected(reason), 0, key, None, None),
            };
            if let Some(own) = &destination
                && !last_destination.as_ref().is_some_and(|last| Arc::ptr_eq(last, own))
            {
                destination_bytes += own.len();
                last_destination = Some(Arc::clone(own));
            }
            let count = destinations.len();
            let destination = *destinations.entry(destination).or_insert(count);
            match key.and_then(|key| last_of_key.insert(key, index)) {
                Some(previous) => schedule.slots[previous].next = Some(index),
                None => heads.push(index),
            }
            schedule.slots.push(Slot {
                state,
                bytes,
                destination,
                next: None,
                max_items: usize::MAX,
            });
            payloads.push(payload);
            if destination_bytes >= MAX_DESTINATION_BYTES {
                break;
            }
        }
        heads.into_iter().for_each(|head| schedule.resume_chain(head));
        (schedule, payloads)
    }

    /// Makes the first open item from `head` on ready. A rejected item holds its chain up until it is
    /// reported, because without a dead-letter queue the task must stop there.
    fn resume_chain(&mut self, head: usize) {
        let mut chain = std::iter::successors(Some(head), |index| self.slots[*index].next);
        let first = chain
            .find(|index| *index >= self.settled && self.slots[*index].state != State::Accepted);
        if let Some(index) = first.filter(|index| self.slots[*index].state == State::Open) {
            self.ready.insert((self.slots[index].destination, index));
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Returns `None` unless a chain is ready.
    pub(super) fn take_request(&mut self, limits: &Limits) -> Option<Request> {
        let &(destination, _) = self.ready.first()?;
        let (mut request, mut max_items) =
            (Request { items: Vec::new(), bytes: 0, heads: Vec::new() }, limits.max_items);
        while let Some(&(_, head)) = self.ready.first().filter(|(own, _)| *own == destination) {
            let (mut next, mut key_bytes) = (Some(head), 0);
            while let Some(index) = next {
                let slot = &self.slots[index];
                key_bytes += slot.bytes;
                let fits_request = request.items.len() < max_items.min(slot.max_items)
                    && request.bytes + slot.bytes <= limits.max_bytes
                    && (index != head || request.heads.len() < limits.max_keys);
                let follows = slot.state == State::Open
                    && slot.destination == destination
                    && limits.max_key_bytes > 0
                    && key_bytes <= limits.max_key_bytes;
                if !(request.items.is_empty() || fits_request && (index == head || follows)) {
                    break;
                }
                request.heads.extend((index == head).then_some(head));
                request.items.push(index);
                (request.bytes, max_items, next) =
                    (request.bytes + slot.bytes, max_items.min(slot.max_items), slot.next);
            }
            if request.heads.last() != Some(&head) {
                break;
            }
            self.ready.pop_first();
        }
        request.items.sort_unstable();
        Some(request)
    }

    pub(super) fn accept(&mut self, index: usize) {
        self.slots[index].state = State::Accepted;
    }

    pub(super) fn reject(&mut self, index: usize, reason: String) {
        self.slots[index].state = State::Rejected(reason);
    }

    /// Rejects the request's item if it has only one. Otherwise its items go into smaller requests.
    pub(super) fn refuse(&mut self, request: &Request, reason: String) {
        match &request.items[..] {
            [only] => self.reject(*only, reason),
            items => items
                .iter()
                .for_each(|index| self.slots[*index].max_items = items.len().div_ceil(2)),
        }
    }

    /// Ends a request. Its items that are still open will be sent again, and so will those that follow them
    /// in their chains. An item is thus never the last of its key to arrive, unless it is the newest.
    pub(super) fn finish(&mut self, request: Request) {
        for &index in &request.items {
            if let Slot { state: State::Open, next: Some(next), .. } = self.slots[index]
                && self.slots[next].state == State::Accepted
            {
                self.slots[next].state = State::Open;
            }
        }
        request.heads.into_iter().for_each(|head| self.resume_chain(head));
    }

    pub(super) fn standing(&mut self) -> Standing {
        while let Some(slot) = self.slots.get(self.settled) {
            match &slot.state {
                State::Accepted => self.settled += 1,
                State::Open => return Standing::Open,
                State::Rejected(reason) => return Standing::Rejected(self.settled, reason.clone()),
            }
        }
        Standing::Done
    }

    /// Goes on after the item of [`Standing::Rejected`]. No request may be in flight.
    pub(super) fn pass_rejected(&mut self) {
        let rejected = self.settled;
        self.settled += 1;
        self.resume_chain(rejected);
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }
}
