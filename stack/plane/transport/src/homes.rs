//! Which of a function's nodes gets the next call.

use offpath_manifest::Plan;
use offpath_wire::{Address, FunctionId, Header, Kind, NodeId};

#[derive(Debug)]
struct Home {
    node: NodeId,
    /// As its engine last said, over the present link.
    is_serving: bool,
    /// Calls from here that it has not answered.
    open: u32,
}

#[derive(Debug)]
pub(crate) struct Homes {
    own: NodeId,
    by_function: Vec<Vec<Home>>,
    turn: usize,
}

fn presence(function: FunctionId, is_serving: bool) -> Header {
    let source = Address { function, ..Address::default() };
    Header::new(Kind::Presence, source, Address::default(), is_serving.into())
}

impl Homes {
    pub fn new(plan: &Plan, own: NodeId) -> Self {
        let home = |node: &NodeId| Home { node: *node, is_serving: false, open: 0 };
        let by_function = plan.functions.iter().map(|it| it.nodes.iter().map(home).collect());
        Self { own, by_function: by_function.collect(), turn: 0 }
    }

    /// Only of a function that has several.
    #[inline]
    fn home(&mut self, function: FunctionId, node: NodeId) -> Option<&mut Home> {
        let homes = self.by_function.get_mut(usize::from(function)).filter(|it| it.len() > 1)?;
        homes.iter_mut().find(|it| it.node == node)
    }

    /// The least busy of those that serve. Of equals this node comes first, and the rest take turns.
    #[inline]
    pub fn begin(&mut self, function: FunctionId) -> NodeId {
        let homes = &mut self.by_function[usize::from(function)];
        if let [only] = &homes[..] {
            return only.node;
        }
        self.turn = self.turn.wrapping_add(1);
        let first = self.turn % homes.len();
        let (early, late) = homes.split_at_mut(first);
        let rank = |it: &&mut Home| (!it.is_serving, it.open, it.node != self.own);
        let home = late.iter_mut().chain(early).min_by_key(rank).expect("it has several");
        home.open += 1;
        home.node
    }

    #[inline]
    pub fn end(&mut self, function: FunctionId, node: NodeId) {
        self.home(function, node).into_iter().for_each(|it| it.open = it.open.saturating_sub(1));
    }

    /// Returns what to tell the peers, if that is news of this node.
    pub fn set(&mut self, function: FunctionId, node: NodeId, is_serving: bool) -> Option<Header> {
        let was = std::mem::replace(&mut self.home(function, node)?.is_serving, is_serving);
        (was != is_serving && node == self.own).then(|| presence(function, is_serving))
    }

    pub fn forget(&mut self, peer: NodeId) {
        let theirs = self.by_function.iter_mut().flatten().filter(|it| it.node == peer);
        theirs.filter(|it| it.node != self.own).for_each(|it| it.is_serving = false);
    }

    /// For a new link.
    pub fn own_news(&self) -> impl Iterator<Item = Header> {
        let serves = |homes: &[Home]| homes.iter().any(|it| it.node == self.own && it.is_serving);
        (0..).zip(&self.by_function).filter(move |it| serves(it.1)).map(|it| presence(it.0, true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const APP: &str =
        "nodes = ['a', 'b', 'c']\nfunctions.f = { command = ['true'], nodes = ['a', 'b', 'c'] }";

    fn serving_everywhere() -> Homes {
        let plan = offpath_manifest::parse(APP, "app.toml".as_ref()).unwrap().plan().unwrap();
        let mut homes = Homes::new(&plan, 1);
        assert_eq!([0, 1, 2].map(|node| homes.set(0, node, true).is_some()), [false, true, false]);
        homes
    }

    #[test]
    fn a_call_stays_here_unless_another_node_is_less_busy() {
        let mut homes = serving_everywhere();
        for _ in 0..3 {
            assert_eq!(homes.begin(0), 1);
            homes.end(0, 1);
        }
        let mut nodes = [(); 3].map(|()| homes.begin(0));
        nodes.sort_unstable();
        assert_eq!(nodes, [0, 1, 2]);
        homes.end(0, 2);
        assert_eq!(homes.begin(0), 2);
    }

    #[test]
    fn a_node_gets_nothing_until_it_says_again_that_it_serves() {
        let mut homes = serving_everywhere();
        homes.forget(0);
        homes.set(0, 2, false);
        assert!((0..9).all(|_| homes.begin(0) == 1));
        homes.set(0, 0, true);
        assert_eq!((homes.begin(0), homes.own_news().count()), (0, 1));
    }
}
