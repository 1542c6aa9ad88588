//! Allocates cells: the numbers under which one transform's state entries are stored in one split.

use std::ops::Range;

use crate::checkpoint::format::state::Cell;

/// The free cells. A new cell is allocated only if no freed cell is left.
#[derive(Clone)]
pub(crate) struct FreeCells(Vec<Range<Cell>>);

impl FreeCells {
    /// All but the `taken` ones, which come in ascending order.
    pub(crate) fn except(taken: impl DoubleEndedIterator<Item = Cell>) -> Self {
        let (mut gaps, mut end) = (Vec::new(), Cell::MAX);
        for cell in taken.rev() {
            gaps.extend(Some(cell.saturating_add(1)..end).filter(|gap| !gap.is_empty()));
            end = cell;
        }
        gaps.push(0..end);
        Self(gaps)
    }

    pub(crate) fn take(&mut self) -> Cell {
        loop {
            match self.0.last_mut().expect("no memory holds an entry for every cell").next() {
                Some(cell) => return cell,
                None => drop(self.0.pop()),
            }
        }
    }

    pub(crate) fn give_back(&mut self, cell: Cell) {
        self.0.pop_if(|last| last.start >= last.end);
        self.0.push(cell..cell.saturating_add(1));
    }

    /// Merges the free ranges once they far outnumber the `taken` cells. The ranges do not count
    /// against `state_limit`, so they must stay small.
    pub(crate) fn shrink(&mut self, taken: impl ExactSizeIterator<Item = Cell>) {
        if self.0.len() > 2 * taken.len() + 8 {
            let mut taken: Vec<_> = taken.collect();
            taken.sort_unstable();
            *self = Self::except(taken.into_iter());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_given_back_comes_first_and_then_the_gaps_from_below() {
        let mut free = FreeCells::except([0, 2, 3, 6, Cell::MAX].into_iter());
        free.give_back(3);
        assert_eq!([(); 6].map(|()| free.take()), [3, 1, 4, 5, 7, 8]);
    }

    #[test]
    fn a_burst_that_is_over_leaves_no_memory_behind() {
        let mut free = FreeCells::except(0..1000);
        (0..1000).filter(|cell| ![1, 700].contains(cell)).for_each(|cell| free.give_back(cell));
        free.shrink([700, 1].into_iter());
        assert_eq!(free.0, [701..Cell::MAX, 2..700, 0..1]);
    }
}
