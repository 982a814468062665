//! Lambda coalescing: what several lambdas have alike becomes one shared helper.

use std::collections::HashMap;

use crate::program::{Op, Program, Target};

/// A shared object takes up its addresses in every lambda's memory, even in those that lack it.
const MAX_SHARED: u32 = 1024;

pub(super) fn apply(program: &mut Program) {
    share_objects(program);
    // Once two helpers are one, their callers may be alike too.
    while share_functions(program) {}
}

/// Gives like objects one address, so that the code that uses them is alike. Each lambda still has
/// the bytes in its own memory, so this is sound for variables too.
fn share_objects(program: &mut Program) {
    let mut firsts = HashMap::new();
    let mut heirs = HashMap::new();
    for lambda in &program.lambdas {
        // Within one lambda, like objects must keep their different addresses.
        let mut counts = HashMap::new();
        for id in program.reach(program.roots(lambda)).objects {
            let object = &program.objects[id];
            if object.size.max(object.align) <= MAX_SHARED && object.pointers.is_empty() {
                let kind =
                    (&object.bytes, object.size, object.align, object.is_constant, object.hint);
                let ordinal = *counts.entry(kind).and_modify(|count| *count += 1).or_insert(0);
                heirs.insert(id, *firsts.entry((kind, ordinal)).or_insert(id));
            }
        }
    }
    for (_, id) in program.lambdas.iter_mut().flat_map(|lambda| &mut lambda.globals) {
        *id = *heirs.get(id).unwrap_or(id);
    }
    let in_code =
        program.functions.iter_mut().flat_map(|it| &mut it.code).filter_map(Op::address_mut);
    let in_data = program.objects.iter_mut().flat_map(|it| &mut it.pointers).map(|it| &mut it.1);
    for address in in_code.chain(in_data) {
        if let Target::Object(id) = &mut address.target {
            *id = *heirs.get(id).unwrap_or(id);
        }
    }
}

/// Returns whether there were any to share.
fn share_functions(program: &mut Program) -> bool {
    let reach = program.reach_of_all();
    let mut firsts = HashMap::new();
    let mut heirs = HashMap::new();
    // Pointers to different functions must compare as different.
    for &id in reach.functions.difference(&reach.pointed_to) {
        let first = *firsts.entry(&program.functions[id]).or_insert(id);
        if first != id {
            heirs.insert(id, first);
        }
    }
    let calls =
        program.functions.iter_mut().flat_map(|it| &mut it.code).filter_map(|op| match op {
            Op::Call(id) => Some(id),
            _ => None,
        });
    let roots = program.lambdas.iter_mut().flat_map(|lambda| {
        let parser = lambda.parser.iter_mut().map(|(_, state)| state);
        parser.chain(&mut lambda.constructors).chain([&mut lambda.entry])
    });
    for id in calls.chain(roots) {
        *id = *heirs.get(id).unwrap_or(id);
    }
    !heirs.is_empty()
}
