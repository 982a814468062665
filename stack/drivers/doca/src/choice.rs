//! Picks one of a machine's DOCA devices, or says why none will do.

use std::fmt;

use crate::Pci;

/// Something that only some devices can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Export,
    Import,
    Dma,
    ComchServer,
    ComchClient,
    ComchPolled,
}

impl Job {
    fn describe(self) -> &'static str {
        match self {
            Self::Export => "export memory to a DPU",
            Self::Import => "import the host's memory",
            Self::Dma => "copy by DMA",
            Self::ComchServer => "serve Comch",
            Self::ComchClient => "connect to Comch",
            Self::ComchPolled => "run Comch producers and consumers",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted<'a> {
    Any,
    At(Pci),
    /// By the name of its RDMA device.
    Named(&'a str),
}

impl From<Option<Pci>> for Wanted<'_> {
    fn from(setting: Option<Pci>) -> Self {
        setting.map_or(Self::Any, Self::At)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Candidate {
    pub pci: String,
    pub name: String,
    /// The first of the needed jobs that it cannot do.
    pub lacks: Option<Job>,
}

impl Candidate {
    fn is(&self, wanted: Wanted) -> bool {
        match wanted {
            Wanted::Any => true,
            Wanted::At(address) => self.pci.parse() == Ok(address),
            Wanted::Named(name) => self.name == name,
        }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} at {}", self.name, self.pci)?;
        self.lacks.iter().try_for_each(|job| write!(out, ", which cannot {}", job.describe()))
    }
}

/// The index of the first candidate that is wanted and able.
pub fn choose(candidates: &[Candidate], wanted: Wanted) -> Result<usize, String> {
    if let Some(index) = candidates.iter().position(|it| it.is(wanted) && it.lacks.is_none()) {
        return Ok(index);
    }
    if candidates.is_empty() {
        return Err("DOCA finds no device; check that `lspci` lists a BlueField, that mlx5_ib is \
                    loaded and that this user may open /dev/infiniband"
            .into());
    }
    let missing = |what: &dyn fmt::Display| {
        (format!("DOCA finds no device {what}"), "name one of them in [network]")
    };
    let (cause, cure) = match (wanted, candidates.iter().any(|it| it.is(wanted))) {
        (Wanted::At(address), false) => missing(&address),
        (Wanted::Named(name), false) => missing(&name),
        _ => (
            "the DOCA device cannot do its job".into(),
            "name another in [network], or check that the BlueField is in DPU mode, with the \
             engine on it and the rest on its host",
        ),
    };
    let found: Vec<_> = candidates.iter().map(|it| format!("({it})")).collect();
    Err(format!("{cause}; there are {}; {cure}", found.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(address: &str) -> Wanted<'static> {
        Wanted::At(address.parse().unwrap())
    }

    /// A physical function, and a scalable one that shares its PCI address.
    fn bluefield() -> [Candidate; 2] {
        let device =
            |name: &str, lacks| Candidate { pci: "0000:3b:00.0".into(), name: name.into(), lacks };
        [device("mlx5_0", Some(Job::Dma)), device("mlx5_2", None)]
    }

    #[test]
    fn every_way_to_name_a_device_finds_the_able_one() {
        for wanted in [Wanted::Any, Wanted::Named("mlx5_2"), at("3b:00.0")] {
            assert_eq!(choose(&bluefield(), wanted), Ok(1), "{wanted:?}");
        }
    }

    #[test]
    fn a_refusal_gives_the_cause_and_the_alternatives() {
        let refusal = |wanted| choose(&bluefield(), wanted).unwrap_err();
        for (wanted, cause) in [
            (Wanted::Named("mlx5_0"), "cannot do its job"),
            (Wanted::Named("mlx5_9"), "no device mlx5_9"),
            (at("3b:00.1"), "no device 0000:3b:00.1"),
        ] {
            let message = refusal(wanted);
            assert!(message.contains(cause), "{message}");
            assert!(message.contains("which cannot copy by DMA"), "{message}");
            assert!(message.contains("mlx5_2 at 0000:3b:00.0"), "{message}");
        }
        assert!(choose(&[], Wanted::Any).unwrap_err().contains("finds no device"));
    }
}
