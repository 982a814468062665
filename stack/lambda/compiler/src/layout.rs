//! Where everything is in each lambda's memory.
//!
//! From address 0 come the stack, the objects that lambdas share, the lambda's far objects and its
//! near ones. The sandbox puts the request behind those. Since the stack grows down and out of the
//! memory, its overflow traps.

use std::collections::{BTreeMap, HashMap};

use offpath_lambda_abi::frame;
use serde::Serialize;
use wasm_encoder::ValType;

use crate::program::{Address, FunctionId, ObjectId, Program, Target, Tier};

/// A little over 64 KiB, so that the stack's top is in the page of the globals and the request.
pub(crate) const STACK_TOP: u32 = (64 << 10) + 512;
/// Zeros between initialised objects are left out of the binary if there are more than this.
const MAX_GAP: usize = 256;

/// Where one of a lambda's named globals went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Global {
    pub lambda: String,
    pub name: String,
    pub size: u32,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// In the code, since nothing writes it.
    Immediate,
    /// A WebAssembly global.
    Register,
    /// Beside the request.
    Near,
    Far,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Immediate => "immediate",
            Self::Register => "register",
            Self::Near => "near",
            Self::Far => "far",
        }
    }
}

pub(crate) struct Layout {
    /// For an object in memory its address, and for a register its index among those of its type.
    places: HashMap<ObjectId, u32>,
    /// How many registers there are of each type.
    registers: BTreeMap<ValType, u32>,
    /// The functions that are called by pointer. A pointer is a place in this list plus one.
    pub table: Vec<FunctionId>,
    pub memories: Vec<Memory>,
}

pub(crate) struct Memory {
    /// By address.
    pub objects: Vec<ObjectId>,
    pub end: u32,
}

/// The next free address and registers.
#[derive(Clone)]
struct Cursor {
    address: u32,
    registers: BTreeMap<ValType, u32>,
}

impl Cursor {
    fn take(&mut self, program: &Program, id: ObjectId) -> u32 {
        let object = &program.objects[id];
        if let Tier::Register(scalar) = object.tier {
            let count = self.registers.entry(scalar).or_default();
            *count += 1;
            return *count - 1;
        }
        // Linking limits the sum of sizes and alignments, so this cannot overflow.
        let address = self.address.next_multiple_of(object.align);
        self.address = address + object.size.max(1);
        address
    }
}

impl Layout {
    pub fn new(program: &Program) -> Self {
        let reach = |lambda| Vec::from_iter(program.reach(program.roots(lambda)).objects);
        let owned = Vec::from_iter(program.lambdas.iter().map(reach));
        let mut owners = BTreeMap::<_, usize>::new();
        for id in owned.iter().flatten() {
            *owners.entry(*id).or_default() += 1;
        }

        let mut places = HashMap::new();
        let mut shared = Cursor { address: STACK_TOP, registers: BTreeMap::new() };
        for (&id, _) in owners.iter().filter(|(_, count)| **count > 1) {
            places.insert(id, shared.take(program, id));
        }
        let (mut registers, mut memories) = (BTreeMap::new(), Vec::new());
        for mut objects in owned {
            objects.sort_by_key(|id| {
                (owners[id] == 1, owners[id] == 1 && program.objects[*id].tier != Tier::Far)
            });
            let mut own = shared.clone();
            for &id in objects.iter().filter(|id| owners[*id] == 1) {
                places.insert(id, own.take(program, id));
            }
            for (scalar, count) in own.registers {
                let most = registers.entry(scalar).or_default();
                *most = count.max(*most);
            }
            memories.push(Memory { objects, end: own.address });
        }
        Self {
            places,
            registers,
            table: Vec::from_iter(program.reach_of_all().pointed_to),
            memories,
        }
    }

    /// The types of the WebAssembly globals that follow the stack pointer.
    pub fn registers(&self) -> impl Iterator<Item = ValType> {
        self.registers.iter().flat_map(|(scalar, count)| (0..*count).map(|_| *scalar))
    }

    /// The index of the WebAssembly global that holds an object.
    pub fn register(&self, program: &Program, id: ObjectId) -> u32 {
        let Tier::Register(scalar) = program.objects[id].tier else {
            unreachable!("only registers are accessed so");
        };
        let before: u32 = self.registers.range(..scalar).map(|(_, count)| count).sum();
        1 + before + self.places[&id]
    }

    pub fn value(&self, address: &Address) -> u32 {
        let base = match &address.target {
            Target::Object(id) => self.places[id],
            Target::Function(id) => {
                self.table.binary_search(id).expect("it was reached") as u32 + 1
            }
            Target::Slot(header) => frame::slot_offset(*header) as u32,
            Target::Null => 0,
            Target::Undefined(name) => unreachable!("linking refuses {name}"),
        };
        base.wrapping_add_signed(address.offset)
    }

    /// What is not zero in a fresh memory, as runs of bytes with their addresses.
    pub fn image(&self, program: &Program, memory: &Memory) -> Vec<(u32, Vec<u8>)> {
        let mut runs = Vec::<(u32, Vec<u8>)>::new();
        for id in &memory.objects {
            let object = &program.objects[*id];
            if !matches!(object.tier, Tier::Near | Tier::Far) {
                continue;
            }
            let mut bytes = object.bytes.clone();
            for (offset, pointer) in &object.pointers {
                let span = *offset as usize..*offset as usize + 4;
                bytes.resize(bytes.len().max(span.end), 0);
                bytes[span].copy_from_slice(&self.value(pointer).to_le_bytes());
            }
            let address = self.places[id];
            match runs.last_mut() {
                _ if bytes.is_empty() => {}
                Some((start, run)) if (address - *start) as usize <= run.len() + MAX_GAP => {
                    run.resize((address - *start) as usize, 0);
                    run.extend(bytes);
                }
                _ => runs.push((address, bytes)),
            }
        }
        runs
    }
}
