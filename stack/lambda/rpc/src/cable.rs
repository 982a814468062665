//! A [`Port`] in memory, for tests and fuzzing.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use crate::{BURST, Port, Station};

/// The frames on their way to one end, back to back.
#[derive(Debug, Default)]
struct Strand {
    bytes: VecDeque<u8>,
    lengths: VecDeque<usize>,
}

/// One end of a link that loses nothing and keeps the order.
#[derive(Debug)]
pub struct Cable {
    station: Station,
    incoming: Rc<RefCell<Strand>>,
    outgoing: Rc<RefCell<Strand>>,
}

impl Cable {
    pub fn between(near: Station, far: Station) -> (Self, Self) {
        let [there, back]: [Rc<RefCell<Strand>>; 2] = Default::default();
        let near = Self { station: near, incoming: back.clone(), outgoing: there.clone() };
        (near, Self { station: far, incoming: there, outgoing: back })
    }

    /// Every frame that has arrived.
    pub fn drain(&mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        while self.receive(&mut |frame| frames.push(frame.into())) > 0 {}
        frames
    }
}

impl Port for Cable {
    fn station(&self) -> Station {
        self.station
    }

    fn receive(&mut self, each: &mut dyn FnMut(&[u8])) -> usize {
        let Strand { bytes, lengths } = &mut *self.incoming.borrow_mut();
        let count = lengths.len().min(BURST);
        for length in lengths.drain(..count) {
            each(&bytes.make_contiguous()[..length]);
            bytes.drain(..length);
        }
        count
    }

    fn send(&mut self, parts: &[&[u8]]) -> bool {
        let Strand { bytes, lengths } = &mut *self.outgoing.borrow_mut();
        parts.iter().for_each(|part| bytes.extend(*part));
        lengths.push_back(parts.iter().map(|part| part.len()).sum());
        true
    }

    fn flush(&mut self) {}
}
