//! A copy of the last short write, in the cache line that announces it. Its reader then fetches one
//! line from the writer's core, not two in a row.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

const WORDS: usize = 6;
const MOST: usize = 8 * WORDS;

#[repr(C)]
pub(crate) struct Preview {
    /// The write's position in the stream and its length, or zero while the words change.
    label: AtomicU64,
    words: [AtomicU64; WORDS],
}

fn label(position: u64, len: usize) -> u64 {
    position << 8 | len as u64
}

impl Preview {
    #[inline]
    pub(crate) fn offer(&self, position: u64, bytes: &[u8]) {
        let mut words = [[0; 8]; WORDS];
        let Some(used) = words.as_flattened_mut().get_mut(..bytes.len()) else { return };
        used.copy_from_slice(bytes);
        self.label.store(0, Relaxed);
        fence(Release);
        for (word, bytes) in self.words.iter().zip(words) {
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
        self.label.store(label(position, bytes.len()), Release);
    }

    /// Fills `into` if that is just what was offered.
    #[inline]
    pub(crate) fn take(&self, position: u64, into: &mut [MaybeUninit<u8>]) -> bool {
        let wanted = label(position, into.len());
        if into.len() > MOST || self.label.load(Acquire) != wanted {
            return false;
        }
        let words = self.words.each_ref().map(|word| word.load(Relaxed).to_le_bytes());
        into.write_copy_of_slice(&words.as_flattened()[..into.len()]);
        fence(Acquire);
        self.label.load(Relaxed) == wanted
    }
}
