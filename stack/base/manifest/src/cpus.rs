//! The cores that a process may use.

use std::fmt;

use rustix::thread::CpuSet;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// `2`, `[0, 1]` or `"0-3,8"`. None means all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Cpus(pub Vec<usize>);

impl Cpus {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn as_set(&self) -> Option<CpuSet> {
        let mut set = CpuSet::new();
        self.0.iter().for_each(|cpu| set.set(*cpu));
        (!self.is_empty()).then_some(set)
    }
}

impl<'de> Visitor<'de> for Cpus {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("cores such as [0, 1] or \"0-3,8\"")
    }

    fn visit_i64<E: Error>(self, cpu: i64) -> Result<Self, E> {
        self.visit_str(&cpu.to_string())
    }

    fn visit_u64<E: Error>(self, cpu: u64) -> Result<Self, E> {
        self.visit_str(&cpu.to_string())
    }

    fn visit_str<E: Error>(mut self, text: &str) -> Result<Self, E> {
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse(), last.trim().parse()) {
                (Ok(first), Ok(last @ ..CpuSet::MAX_CPU)) if first <= last => {
                    self.0.extend(first..=last)
                }
                _ => {
                    return Err(E::custom(format!(
                        "{text:?} is not cores from 0 to 1023, such as \"0-3,8\""
                    )));
                }
            }
            self.0.sort_unstable();
            self.0.dedup();
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self(more)) = items.next_element()? {
            self.0.extend(more);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Cpus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}
