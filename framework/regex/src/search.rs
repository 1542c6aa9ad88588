//! Finds matches by following every path through the automaton at once (Pike's algorithm).

use std::mem::swap;
use std::ops::Range;

use regex_automata::nfa::thompson::{NFA, State};
use regex_automata::util::look::Look;
use regex_automata::util::primitives::StateID;

use crate::{Assertions, Regex};

/// Visiting this many states takes about as long as one step of a jq expression.
const VISITS_PER_STEP: usize = 8;

/// Skipping this many bytes, or copying this many positions, counts as one visit.
const ITEMS_PER_VISIT: usize = 8;

/// The position of a group that has not matched.
const UNSET: usize = usize::MAX;

/// A search has used all the steps that it was given.
#[derive(Debug, PartialEq, Eq)]
pub struct OutOfSteps;

/// The byte ranges of one match and of its groups.
pub struct Captures(Vec<usize>);

impl Captures {
    pub fn whole(&self) -> Range<usize> {
        self.group(0).unwrap_or_default()
    }

    /// Returns `None` if the group took no part in the match.
    pub fn group(&self, index: usize) -> Option<Range<usize>> {
        let &[start, end] = self.0.as_chunks().0.get(index)?;
        (start != UNSET && end != UNSET).then_some(start..end)
    }
}

/// The bytes at which a match can begin. A search skips all others.
pub(crate) struct StartBytes([bool; 256]);

impl StartBytes {
    pub(crate) fn of(nfa: &NFA) -> Self {
        let mut bytes = [false; 256];
        for state in first_states(nfa, |_| true) {
            if matches!(state, State::Match { .. }) {
                return Self([true; 256]);
            }
            for byte in 0..=u8::MAX {
                bytes[usize::from(byte)] |= after_byte(state, byte).is_some();
            }
        }
        Self(bytes)
    }
}

/// The states at which a match ends or reads its first byte. Only assertions for which `may_hold`
/// is true are followed.
pub(crate) fn first_states(nfa: &NFA, may_hold: fn(Look) -> bool) -> impl Iterator<Item = &State> {
    let mut seen = vec![false; nfa.states().len()];
    let mut pending = vec![nfa.start_anchored()];
    std::iter::from_fn(move || {
        while let Some(id) = pending.pop() {
            if std::mem::replace(&mut seen[id.as_usize()], true) {
                continue;
            }
            match nfa.state(id) {
                State::Look { look, next } => pending.extend(may_hold(*look).then_some(next)),
                State::Capture { next, .. } => pending.push(*next),
                State::Union { alternates } => pending.extend(alternates),
                State::BinaryUnion { alt1, alt2 } => pending.extend([alt1, alt2]),
                state => return Some(state),
            }
        }
        None
    })
}

pub(crate) fn after_byte(state: &State, byte: u8) -> Option<StateID> {
    match state {
        State::ByteRange { trans } => trans.matches_byte(byte).then_some(trans.next),
        State::Sparse(transitions) => transitions.matches_byte(byte),
        State::Dense(transitions) => transitions.matches_byte(byte),
        _ => None,
    }
}

/// The paths that have reached one position of the text, in order of preference.
#[derive(Default)]
struct Paths {
    states: Vec<StateID>,
    /// The group positions of each path, one path after another.
    positions: Vec<usize>,
}

impl Paths {
    fn clear(&mut self) {
        self.states.clear();
        self.positions.clear();
    }
}

enum Pending {
    Visit(StateID),
    Restore { slot: usize, position: usize },
}

/// Follows the transitions that consume no byte.
struct Expander<'a> {
    nfa: &'a NFA,
    assertions: Option<Assertions>,
    text: &'a str,
    /// The group positions of the path that is being followed.
    positions: Vec<usize>,
    pending: Vec<Pending>,
    /// For each state, the last round in which a path reached it. Only the first path counts.
    reached: Vec<u64>,
    round: u64,
    /// Visits that were not yet subtracted from the caller's steps.
    visits: usize,
}

impl Expander<'_> {
    /// Adds to `paths` the states that `from` leads to at the position `at`.
    fn expand(&mut self, from: StateID, at: usize, paths: &mut Paths) {
        self.pending.push(Pending::Visit(from));
        while let Some(pending) = self.pending.pop() {
            match pending {
                Pending::Restore { slot, position } => self.positions[slot] = position,
                Pending::Visit(first) => {
                    let mut next = Some(first);
                    while let Some(id) = next {
                        next = self.visit(id, at, paths);
                    }
                }
            }
        }
    }

    /// Returns the preferred next state, and adds the others to the pending stack.
    fn visit(&mut self, id: StateID, at: usize, paths: &mut Paths) -> Option<StateID> {
        self.visits += 1;
        if std::mem::replace(&mut self.reached[id.as_usize()], self.round) == self.round {
            return None;
        }
        match self.nfa.state(id) {
            State::Look { look, next } => {
                let holds = match self.assertions {
                    Some(holds) => holds(*look, self.text, at),
                    None => self.nfa.look_matcher().matches(*look, self.text.as_bytes(), at),
                };
                holds.then_some(*next)
            }
            State::BinaryUnion { alt1, alt2 } => {
                self.pending.push(Pending::Visit(*alt2));
                Some(*alt1)
            }
            State::Union { alternates } => {
                let (first, others) = alternates.split_first()?;
                self.pending.extend(others.iter().rev().copied().map(Pending::Visit));
                Some(*first)
            }
            State::Capture { next, slot, .. } => {
                let slot = slot.as_usize();
                if let Some(position) = self.positions.get_mut(slot) {
                    self.pending.push(Pending::Restore { slot, position: *position });
                    *position = at;
                }
                Some(*next)
            }
            _ => {
                self.visits += self.positions.len() / ITEMS_PER_VISIT;
                paths.states.push(id);
                paths.positions.extend_from_slice(&self.positions);
                None
            }
        }
    }

    fn pay(&mut self, steps: &mut usize) -> Result<(), OutOfSteps> {
        let left = steps.checked_sub(self.visits / VISITS_PER_STEP);
        self.visits %= VISITS_PER_STEP;
        *steps = left.unwrap_or(0);
        left.map(|_| ()).ok_or(OutOfSteps)
    }
}

/// Finds the matches in one text, from left to right and without overlap.
pub struct Searcher<'a> {
    regex: &'a Regex,
    text: &'a str,
    expander: Expander<'a>,
    current: Paths,
    following: Paths,
    previous_end: Option<usize>,
    /// Whether empty matches are refused. This requires the positions of groups.
    pub(crate) skips_empty: bool,
}

impl<'a> Searcher<'a> {
    pub fn new(regex: &'a Regex, text: &'a str) -> Self {
        let mut searcher = Self::without_groups(regex, text);
        searcher.expander.positions = vec![UNSET; 2 * regex.group_count()];
        searcher
    }

    /// Creates a searcher that stops as soon as it knows that a match exists.
    pub(crate) fn without_groups(regex: &'a Regex, text: &'a str) -> Self {
        let expander = Expander {
            nfa: &regex.nfa,
            assertions: regex.assertions,
            text,
            positions: Vec::new(),
            pending: Vec::new(),
            reached: vec![0; regex.state_count()],
            round: 0,
            visits: VISITS_PER_STEP + regex.state_count() / ITEMS_PER_VISIT,
        };
        let (current, following) = (Paths::default(), Paths::default());
        Self { regex, text, expander, current, following, previous_end: None, skips_empty: false }
    }

    /// Returns the next match. The work is subtracted from `steps`.
    pub fn next(&mut self, steps: &mut usize) -> Result<Option<Captures>, OutOfSteps> {
        let from = self.previous_end.unwrap_or(0);
        let mut found = self.search(from, steps)?;
        // An empty match directly after the previous match does not count.
        if found.as_ref().is_some_and(|found| Some(found.whole().end) == self.previous_end) {
            found = self.search(from + 1, steps)?;
        }
        self.previous_end = Some(found.as_ref().map_or(self.text.len() + 1, |it| it.whole().end));
        Ok(found)
    }

    pub(crate) fn search(
        &mut self,
        mut at: usize,
        steps: &mut usize,
    ) -> Result<Option<Captures>, OutOfSteps> {
        let Self { regex, text, expander, current, following, skips_empty, .. } = self;
        let (nfa, bytes, width) = (&regex.nfa, text.as_bytes(), expander.positions.len());
        let is_anchored = nfa.is_always_start_anchored();
        let mut found: Option<Vec<usize>> = None;
        current.clear();
        while at <= bytes.len() {
            let may_begin = found.is_none() && (at == 0 || !is_anchored);
            if current.states.is_empty() {
                if !may_begin {
                    break;
                }
                if !is_anchored {
                    let is_useless = |byte: &&u8| !regex.start_bytes.0[usize::from(**byte)];
                    let skipped = bytes[at..].iter().take_while(is_useless).count();
                    expander.visits += skipped / ITEMS_PER_VISIT;
                    at += skipped;
                }
                expander.round += 1;
            }
            if may_begin && text.is_char_boundary(at) {
                expander.positions.fill(UNSET);
                expander.expand(nfa.start_anchored(), at, current);
            }

            expander.round += 1;
            expander.visits += 1;
            following.clear();
            for (index, id) in current.states.iter().enumerate() {
                let (state, positions) =
                    (nfa.state(*id), &current.positions[index * width..][..width]);
                if matches!(state, State::Match { .. }) && !(*skips_empty && positions[0] == at) {
                    positions.clone_into(found.get_or_insert_default());
                    // The remaining paths have lower priority than this match.
                    break;
                }
                if let Some(next) = bytes.get(at).and_then(|byte| after_byte(state, *byte)) {
                    expander.positions.copy_from_slice(positions);
                    expander.expand(next, at + 1, following);
                }
            }
            expander.pay(steps)?;
            if width == 0 && found.is_some() {
                break;
            }
            swap(current, following);
            at += 1;
        }
        Ok(found.map(Captures))
    }
}
