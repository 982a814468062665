//! An estimate of what fits on a node. The scheduler has the last word.

use std::ops::AddAssign;

use serde_json::Value;

use crate::json::Json;

/// Thousandths of a core, of a byte and of a pod, which Kubernetes rounds its quantities up to.
#[derive(Clone, Copy, Default)]
pub struct Resources([u64; 3]);

/// Of a quantity such as `250m`, `1.5Gi` or `1e3`. The API server has checked its form.
fn thousandths(quantity: &str) -> u64 {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let suffix = &quantity[number.len()..];
    let power = suffix.get(..1).and_then(|it| "KMGTPE".find(it)).map_or(1, |at| at as i32 + 1);
    let unit = match suffix {
        "n" => 1e-6,
        "u" => 1e-3,
        "m" => 1.0,
        "" => 1e3,
        _ if suffix.ends_with('i') => 1e3 * 1024f64.powi(power),
        _ => 1e3 * 1000f64.powi(power),
    };
    (number.parse().unwrap_or(0.0) * unit).round() as u64
}

impl Resources {
    pub fn read<'a>(quantity: impl Fn(&'static str) -> Option<&'a str>) -> Self {
        Self(["cpu", "memory", "pods"].map(|it| thousandths(quantity(it).unwrap_or_default())))
    }

    /// By one pod of these containers. A limit stands for a request that is left out.
    pub fn wanted_by<'a>(containers: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut total = Self([0, 0, 1000]);
        for resources in containers.into_iter().map(|it| &it["resources"]) {
            let asked =
                |it| resources["requests"].get(it).unwrap_or(&resources["limits"][it]).text();
            total += Self([thousandths(asked("cpu")), thousandths(asked("memory")), 0]);
        }
        total
    }

    pub fn holds(self, wanted: Self) -> bool {
        self.0.iter().zip(wanted.0).all(|(has, wanted)| wanted <= *has)
    }
}

impl AddAssign for Resources {
    fn add_assign(&mut self, other: Self) {
        self.0 = [0, 1, 2].map(|at| self.0[at].saturating_add(other.0[at]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_every_unit() {
        for (text, value) in [
            ("", 0),
            ("2", 2000),
            ("0.1", 100),
            ("250m", 250),
            ("1k", 1_000_000),
            ("1e3", 1_000_000),
            ("3M", 3_000_000_000),
            ("2Ki", 2_048_000),
            ("1.5Gi", 1000 * (3 << 29)),
        ] {
            assert_eq!(thousandths(text), value, "{text}");
        }
    }
}
