//! Match reduction: one parser and one match stage, with no more than the lambdas need.

use std::iter;

use offpath_lambda_abi::Header;

use crate::program::{Dispatch, Program};

pub(super) fn apply(program: &mut Program) {
    for lambda in &mut program.lambdas {
        let with_outer = |header: &Header| iter::successors(Some(*header), |it| it.outer());
        let needed = Vec::from_iter(lambda.headers.iter().flat_map(with_outer));
        lambda.parser.retain(|(header, _)| needed.contains(header));
    }

    let mut common = program.lambdas[0].parser.clone();
    common.retain(|state| program.lambdas.iter().all(|lambda| lambda.parser.contains(state)));
    for lambda in &mut program.lambdas {
        lambda.parser.retain(|state| !common.contains(state));
    }
    program.common_parser = common.into_iter().map(|(_, state)| state).collect();
    program.dispatch = Dispatch::Branches;
}
