//! λ-NIC's three optimisations. None changes what a lambda answers.

mod coalescing;
mod match_reduction;
mod stratification;

use crate::program::Program;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Pass {
    /// Keep one copy of the code and constants that lambdas have in common
    Coalescing,
    /// Parse only the headers in use, and match by branches in place of a table
    MatchReduction,
    /// Place each global by its size and by how it is used
    Stratification,
}

impl Pass {
    pub const ALL: [Self; 3] = [Self::Coalescing, Self::MatchReduction, Self::Stratification];

    pub fn name(self) -> &'static str {
        match self {
            Self::Coalescing => "coalescing",
            Self::MatchReduction => "match-reduction",
            Self::Stratification => "stratification",
        }
    }

    pub(crate) fn apply(self, program: &mut Program) {
        match self {
            Self::Coalescing => coalescing::apply(program),
            Self::MatchReduction => match_reduction::apply(program),
            Self::Stratification => stratification::apply(program),
        }
    }
}
