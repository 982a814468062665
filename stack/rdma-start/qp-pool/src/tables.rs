//! Swift's two tables, by QP set. With `n` peers, QP set `k` has the queue pairs `k × n` to `k × n
//! + n`, whose destinations are the peers in order.

/// A row of the assignment table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Assignment {
    /// Being made or renewed.
    Unready,
    Free,
    /// By this child, once it has been forked.
    Held(Option<u32>),
}

pub(crate) struct Tables<T> {
    /// The QP table: what a free row has to give.
    qp_sets: Vec<Option<T>>,
    assignments: Vec<Assignment>,
    /// QP sets are added while fewer than this are free or on their way.
    threshold: usize,
    most: usize,
}

impl<T> Tables<T> {
    pub fn new(threshold: usize, most: usize) -> Self {
        Self { qp_sets: Vec::new(), assignments: Vec::new(), threshold, most }
    }

    /// Adds one row, and returns it, unless there is enough for the threshold and those `waiting`.
    pub fn refill(&mut self, waiting: usize) -> Option<usize> {
        let unheld = self.assignments.iter().filter(|it| !matches!(it, Assignment::Held(_)));
        (unheld.count() < self.threshold.max(waiting) && self.qp_sets.len() < self.most).then(
            || {
                self.qp_sets.push(None);
                self.assignments.push(Assignment::Unready);
                self.qp_sets.len() - 1
            },
        )
    }

    /// Undoes [`refill`](Self::refill).
    pub fn remove_last(&mut self) {
        self.qp_sets.pop();
        self.assignments.pop();
    }

    pub fn offer(&mut self, row: usize, qp_set: T) {
        assert_eq!(self.assignments[row], Assignment::Unready);
        (self.qp_sets[row], self.assignments[row]) = (Some(qp_set), Assignment::Free);
    }

    /// Takes an offer back, unless it has been taken up.
    pub fn withdraw(&mut self, row: usize) -> Option<T> {
        self.qp_sets[row].take().inspect(|_| self.assignments[row] = Assignment::Unready)
    }

    /// The first free row.
    pub fn take(&mut self) -> Option<(usize, T)> {
        let row = self.assignments.iter().position(|it| *it == Assignment::Free)?;
        self.assignments[row] = Assignment::Held(None);
        Some((row, self.qp_sets[row].take().expect("a free row has a QP set")))
    }

    pub fn assign(&mut self, row: usize, child: u32) {
        assert_eq!(self.assignments[row], Assignment::Held(None));
        self.assignments[row] = Assignment::Held(Some(child));
    }

    pub fn release(&mut self, row: usize) {
        self.assignments[row] = Assignment::Unready;
    }

    pub fn is_held(&self, row: usize) -> bool {
        matches!(self.assignments[row], Assignment::Held(_))
    }

    /// The children that hold a QP set, if no row is left for another.
    pub fn holders_of_all(&self) -> Option<Vec<u32>> {
        let child = |it: &Assignment| if let Assignment::Held(child) = it { *child } else { None };
        let children: Vec<_> = self.assignments.iter().filter_map(child).collect();
        (children.len() == self.most).then_some(children)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(tables: &mut Tables<usize>, waiting: usize) -> usize {
        let rows: Vec<_> = std::iter::from_fn(|| tables.refill(waiting)).collect();
        rows.iter().for_each(|row| tables.offer(*row, *row));
        rows.len()
    }

    #[test]
    fn it_grows_below_the_threshold_and_for_those_that_wait_up_to_its_limit() {
        let mut tables = Tables::new(2, 6);
        assert_eq!((fill(&mut tables, 0), fill(&mut tables, 2)), (2, 0));
        assert_eq!(tables.take(), Some((0, 0)));
        assert_eq!(fill(&mut tables, 0), 1);
        assert_eq!(fill(&mut tables, 3), 1);
        assert_eq!(fill(&mut tables, 100), 2);
    }

    #[test]
    fn a_row_is_given_again_only_with_a_new_qp_set() {
        let mut tables = Tables::new(1, 1);
        fill(&mut tables, 0);
        assert_eq!((tables.take(), tables.take()), (Some((0, 0)), None));
        tables.assign(0, 42);
        assert_eq!((tables.withdraw(0), tables.holders_of_all()), (None, Some(vec![42])));
        tables.release(0);
        assert_eq!((tables.take(), tables.holders_of_all()), (None, None));
        tables.offer(0, 7);
        assert_eq!((tables.withdraw(0), tables.take()), (Some(7), None));
        tables.offer(0, 8);
        assert_eq!(tables.take(), Some((0, 8)));
    }
}
