//! The points in time that traced calls pass. Each thread keeps its latest.
//!
//! A function passes its points to its agent, and the supervisor asks each daemon for its own.
//! Their times are those of the machine's monotonic clock.

use std::cell::RefCell;
use std::collections::VecDeque;

use offpath_os::clock::{self, Nanos};
use offpath_wire::{FunctionId, Mark};
use serde::{Deserialize, Serialize};

const MOST_POINTS: usize = 1 << 15;

/// In the order in which a call passes them. It passes only those of the parts on its way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// The gateway has a request. That is the first call of its trace, and the parent of the next.
    Read {
        traceparent: String,
        route: String,
        unix_ns: u64,
    },
    Sent {
        parent: u32,
        callee: FunctionId,
    },
    /// By the caller's engine.
    Routed,
    /// It has had its credit and its turn on the link.
    Left,
    /// At the callee's engine.
    Arrived,
    Delivered,
    Began,
    Replied,
    /// To the callee's engine.
    Returned,
    /// To the caller, by its engine.
    Handed,
    Answered,
    /// The gateway has written the response.
    Done {
        status: u16,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Point {
    pub trace: u32,
    pub call: u32,
    pub time: Nanos,
    pub step: Step,
}

thread_local!(static POINTS: RefCell<VecDeque<Point>> = RefCell::default());

#[cold]
pub fn record(mark: Mark, step: Step) {
    record_at(mark, step, clock::now());
}

#[cold]
pub fn record_at(mark: Mark, step: Step, time: Nanos) {
    keep(Point { trace: mark.trace.get(), call: mark.call, time, step });
}

pub fn keep(point: Point) {
    POINTS.with_borrow_mut(|points| {
        if points.len() == MOST_POINTS {
            points.pop_front();
        }
        points.push_back(point);
    });
}

/// Records that the handler of `parent` calls `callee`, and returns that call's mark.
#[cold]
pub fn call(parent: Mark, callee: FunctionId) -> Mark {
    let mark = Mark { call: u32::from_ne_bytes(offpath_os::random()).max(1), ..parent };
    record(mark, Step::Sent { parent: parent.call, callee });
    mark
}

pub fn all() -> Vec<Point> {
    POINTS.with_borrow(|points| points.iter().cloned().collect())
}

/// The oldest, which are then forgotten here.
pub fn take(most: usize) -> Vec<Point> {
    POINTS.with_borrow_mut(|points| points.drain(..most.min(points.len())).collect())
}
