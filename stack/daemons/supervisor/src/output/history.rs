//! The latest lines of an app's output, for `offpath logs`.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use offpath_os::clock::{self, Nanos};
use serde::Serialize;

const ROOM: usize = 4 << 20;
const LONGEST_LINE: usize = 16 << 10;

#[derive(Clone, Serialize)]
pub(crate) struct Line {
    number: u64,
    /// On the clock of traces.
    time: Nanos,
    /// The replica's name, or `None` for a line of Offpath's own.
    function: Option<String>,
    text: String,
}

impl Line {
    fn size(&self) -> usize {
        size_of::<Self>() + self.text.len()
    }
}

/// The lines, and their size. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct History(Arc<Mutex<(VecDeque<Line>, usize)>>);

impl History {
    pub(super) fn add(&self, function: Option<&str>, lines: &[u8]) {
        let (kept, size) = &mut *self.0.lock().expect("nothing panics with the lock");
        let time = clock::now();
        for text in lines.split_inclusive(|byte| *byte == b'\n') {
            let text = String::from_utf8_lossy(&text[..(text.len() - 1).min(LONGEST_LINE)]).into();
            let number = kept.back().map_or(0, |it| it.number + 1);
            kept.push_back(Line { number, time, function: function.map(Into::into), text });
            *size += kept.back().map_or(0, Line::size);
            while *size > ROOM {
                *size -= kept.pop_front().as_ref().map_or(*size, Line::size);
            }
        }
    }

    pub fn since(&self, first: u64) -> Vec<Line> {
        let (kept, _) = &*self.0.lock().expect("nothing panics with the lock");
        kept.range(kept.partition_point(|it| it.number < first)..).cloned().collect()
    }
}
