//! The numbers under which one transform's state in one split may be stored.

use std::ops::Range;

/// The cells that are free. It hands out an unused one only when all that were ever used are taken.
#[derive(Clone)]
pub(crate) struct FreeCells(Vec<Range<u64>>);

impl FreeCells {
    /// All but the `taken` ones, which come in ascending order.
    pub(crate) fn except(taken: impl DoubleEndedIterator<Item = u64>) -> Self {
        let (mut gaps, mut end) = (Vec::new(), u64::MAX);
        for cell in taken.rev() {
            gaps.extend(Some(cell.saturating_add(1)..end).filter(|gap| !gap.is_empty()));
            end = cell;
        }
        gaps.push(0..end);
        Self(gaps)
    }

    pub(crate) fn take(&mut self) -> u64 {
        loop {
            match self.0.last_mut().expect("no memory holds an entry for every cell").next() {
                Some(cell) => return cell,
                None => drop(self.0.pop()),
            }
        }
    }

    pub(crate) fn give_back(&mut self, cell: u64) {
        self.0.pop_if(|last| last.is_empty());
        self.0.push(cell..cell.saturating_add(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_given_back_comes_first_and_then_the_gaps_from_below() {
        let mut free = FreeCells::except([0, 2, 3, 6, u64::MAX].into_iter());
        free.give_back(3);
        assert_eq!([(); 6].map(|()| free.take()), [3, 1, 4, 5, 7, 8]);
    }
}
