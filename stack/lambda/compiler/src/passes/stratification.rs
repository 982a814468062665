//! Memory stratification: each global goes to the cheapest place that can hold it.
//!
//! A scalar that is only ever read or written whole needs no address. It becomes a WebAssembly
//! global, or a constant if nothing writes it. Of the rest, the small ones stay beside the request,
//! and the large ones move out of the way.

use std::collections::{BTreeMap, HashSet};

use wasm_encoder::ValType;

use crate::program::{Access, FunctionId, ObjectId, Op, Program, Reach, Target, Tier};

const MAX_NEAR: u32 = 256;
/// Every lambda of a program pays for as many registers as the one that has most.
const MAX_REGISTERS: usize = 64;

/// An access to the whole of a scalar, at the constant address zero plus the scalar's.
struct Direct {
    function: FunctionId,
    /// Where the zero and the access are in the function's code.
    zero: usize,
    access: usize,
    scalar: ValType,
    is_store: bool,
}

pub(super) fn apply(program: &mut Program) {
    let reach = program.reach_of_all();
    for object in &mut program.objects {
        let by_size = if object.size <= MAX_NEAR { Tier::Near } else { Tier::Far };
        object.tier = object.hint.unwrap_or(by_size);
    }

    let mut scalars = find_scalars(program, &reach);
    for lambda in &program.lambdas {
        let own = program.reach(program.roots(lambda)).objects;
        let is_written =
            |id: &_| scalars.get(id).is_some_and(|all| all.iter().any(|it| it.is_store));
        for excess in Vec::from_iter(own.into_iter().filter(is_written).skip(MAX_REGISTERS)) {
            scalars.remove(&excess);
        }
    }

    let mut zeros = HashSet::new();
    for (id, uses) in scalars {
        let (object, scalar) = (&mut program.objects[id], uses[0].scalar);
        let is_written = uses.iter().any(|it| it.is_store);
        object.tier = if is_written { Tier::Register(scalar) } else { Tier::Immediate };
        for Direct { function, zero, access, is_store, .. } in uses {
            zeros.insert((function, zero));
            program.functions[function].code[access] = match (is_store, is_written) {
                (true, _) => Op::Set(id),
                (false, true) => Op::Get(id),
                (false, false) => object.first_value(scalar),
            };
        }
    }
    for id in reach.functions {
        let mut places = 0..;
        program.functions[id]
            .code
            .retain(|_| places.next().is_some_and(|at| !zeros.contains(&(id, at))));
    }
}

/// The objects whose every use is direct and of one type.
fn find_scalars(program: &Program, reach: &Reach) -> BTreeMap<ObjectId, Vec<Direct>> {
    let mut uses = BTreeMap::<_, Vec<_>>::new();
    let mut addressed = HashSet::new();
    for &function in &reach.functions {
        for (place, op) in program.functions[function].code.iter().enumerate() {
            if let Some(Target::Object(id)) = op.address().map(|address| &address.target) {
                match direct(program, function, place, *id) {
                    Some(direct) => uses.entry(*id).or_default().push(direct),
                    None => _ = addressed.insert(*id),
                }
            }
        }
    }
    for (_, pointer) in reach.objects.iter().flat_map(|id| &program.objects[*id].pointers) {
        if let Target::Object(id) = pointer.target {
            addressed.insert(id);
        }
    }
    uses.retain(|id, uses| {
        let object = &program.objects[*id];
        let is_plain =
            object.hint.is_none() && object.pointers.is_empty() && !addressed.contains(id);
        is_plain && uses.iter().all(|it| it.scalar == uses[0].scalar)
    });
    uses
}

fn direct(program: &Program, function: FunctionId, access: usize, id: ObjectId) -> Option<Direct> {
    let code = &program.functions[function].code;
    let Op::Access(Access { address, is_store, scalar: Some(scalar), .. }) = &code[access] else {
        return None;
    };
    let width = if matches!(scalar, ValType::I32 | ValType::F32) { 4 } else { 8 };
    let is_whole = address.offset == 0 && program.objects[id].size == width;
    // A store has its value on top of its address.
    let zero = producer(program, &code[..access], u32::from(*is_store))?;
    let found = Direct { function, zero, access, scalar: *scalar, is_store: *is_store };
    (is_whole && code[zero] == Op::Const(0)).then_some(found)
}

/// The instruction that pushed what is `depth` below the top of the stack after `code`, unless
/// control flow comes between.
fn producer(program: &Program, code: &[Op], mut depth: u32) -> Option<usize> {
    for (place, op) in code.iter().enumerate().rev() {
        let (pops, pushes) = match op {
            Op::Plain { arity, .. } => (*arity)?,
            Op::Access(access) => access.arity,
            Op::Const(_) | Op::Address(_) | Op::Get(_) | Op::GetStackPointer => (0, 1),
            Op::Set(_) | Op::SetStackPointer => (1, 0),
            Op::Call(id) => {
                let signature = &program.functions[*id].signature;
                (signature.params.len() as u32, signature.results.len() as u32)
            }
            Op::CallIndirect(it) => (it.params.len() as u32 + 1, it.results.len() as u32),
            Op::Undefined(_) => return None,
        };
        if depth < pushes {
            return Some(place);
        }
        depth = depth - pushes + pops;
    }
    None
}
