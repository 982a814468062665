//! A program as the passes see it: code and data that refer to each other by name, not by address.

use std::collections::BTreeSet;

use offpath_lambda_abi::Header;
use wasm_encoder::{Encode, Instruction, ValType};

pub(crate) type FunctionId = usize;
pub(crate) type ObjectId = usize;

/// What no lambda reaches stays in the lists, and is left out of the binary.
#[derive(Clone, Default)]
pub(crate) struct Program {
    pub functions: Vec<Function>,
    pub objects: Vec<Object>,
    pub lambdas: Vec<Lambda>,
    pub dispatch: Dispatch,
    /// The parser's states that run before the match, for every lambda.
    pub common_parser: Vec<FunctionId>,
}

/// How the match stage finds a lambda.
#[derive(Clone, Copy, Default)]
pub(crate) enum Dispatch {
    #[default]
    Table,
    Branches,
}

#[derive(Clone)]
pub(crate) struct Lambda {
    pub name: String,
    pub entry: FunctionId,
    pub constructors: Vec<FunctionId>,
    /// The states that run before it, outer headers first.
    pub parser: Vec<(Header, FunctionId)>,
    /// Those that its code uses.
    pub headers: Vec<Header>,
    pub idempotent: bool,
    /// The globals that it uses and that have a name in the source.
    pub globals: Vec<(String, ObjectId)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    pub params: Vec<ValType>,
    pub results: Vec<ValType>,
}

impl Signature {
    pub fn of_i32(params: usize, results: usize) -> Self {
        Self { params: vec![ValType::I32; params], results: vec![ValType::I32; results] }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Function {
    pub signature: Signature,
    pub locals: Vec<(u32, ValType)>,
    pub code: Vec<Op>,
}

/// One instruction.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// It needs no linking. `arity` is how many values it pops and pushes, unless it is control
    /// flow.
    Plain {
        bytes: Vec<u8>,
        arity: Option<(u32, u32)>,
    },
    Const(i32),
    Call(FunctionId),
    CallIndirect(Signature),
    GetStackPointer,
    SetStackPointer,
    /// Pushes it.
    Address(Address),
    Access(Access),
    /// Of an object in [`Tier::Register`].
    Get(ObjectId),
    Set(ObjectId),
    /// A use of something that nothing defines. It is an error only if a lambda reaches it.
    Undefined(String),
}

impl From<Instruction<'_>> for Op {
    fn from(instruction: Instruction<'_>) -> Self {
        let mut bytes = Vec::new();
        instruction.encode(&mut bytes);
        Self::Plain { bytes, arity: None }
    }
}

/// A load or a store with an address as its constant offset.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub address: Address,
    /// The instruction's bytes before and after that offset.
    pub head: Vec<u8>,
    pub tail: Vec<u8>,
    pub is_store: bool,
    pub arity: (u32, u32),
    /// Set if it moves a whole value of this type, with no change of width.
    pub scalar: Option<ValType>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub target: Target,
    pub offset: i32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Object(ObjectId),
    Function(FunctionId),
    /// The header's offset among the extracted ones.
    Slot(Header),
    /// A weak symbol that nothing defines.
    Null,
    Undefined(String),
}

/// A global, or a constant such as a string.
#[derive(Clone)]
pub(crate) struct Object {
    pub name: String,
    pub size: u32,
    pub align: u32,
    /// Its first value, without the zeros at the end.
    pub bytes: Vec<u8>,
    /// Where its first value holds addresses.
    pub pointers: Vec<(u32, Address)>,
    pub is_constant: bool,
    /// What the source asks for.
    pub hint: Option<Tier>,
    pub tier: Tier,
}

impl Object {
    /// The instruction that pushes its first value.
    pub fn first_value(&self, scalar: ValType) -> Op {
        let mut bytes = [0; 8];
        bytes[..self.bytes.len()].copy_from_slice(&self.bytes);
        let bits = u64::from_le_bytes(bytes);
        let instruction = match scalar {
            ValType::I32 => Instruction::I32Const(bits as i32),
            ValType::F32 => Instruction::F32Const(wasm_encoder::Ieee32::new(bits as u32)),
            ValType::F64 => Instruction::F64Const(wasm_encoder::Ieee64::new(bits)),
            _ => Instruction::I64Const(bits as i64),
        };
        instruction.into()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Tier {
    /// In the code that reads it.
    Immediate,
    /// In a WebAssembly global.
    Register(ValType),
    /// In memory, beside the request.
    Near,
    Far,
}

/// All that some functions can come to use.
#[derive(Default)]
pub(crate) struct Reach {
    pub functions: BTreeSet<FunctionId>,
    /// Those of `functions` whose address is taken.
    pub pointed_to: BTreeSet<FunctionId>,
    pub objects: BTreeSet<ObjectId>,
    pub headers: BTreeSet<Header>,
    pub undefined: BTreeSet<String>,
}

impl Program {
    pub fn add(&mut self, signature: Signature, code: Vec<Op>) -> FunctionId {
        self.functions.push(Function { signature, locals: Vec::new(), code });
        self.functions.len() - 1
    }

    /// What may run for one lambda, with its parser.
    pub fn roots(&self, lambda: &Lambda) -> Vec<FunctionId> {
        let parser = lambda.parser.iter().map(|(_, state)| state).chain(&self.common_parser);
        parser.chain(&lambda.constructors).chain([&lambda.entry]).copied().collect()
    }

    pub fn reach_of_all(&self) -> Reach {
        self.reach(self.lambdas.iter().flat_map(|lambda| self.roots(lambda)))
    }

    pub fn reach(&self, roots: impl IntoIterator<Item = FunctionId>) -> Reach {
        let mut reach = Reach::default();
        let (mut functions, mut targets) = (Vec::from_iter(roots), Vec::new());
        loop {
            if let Some(id) = functions.pop() {
                if !reach.functions.insert(id) {
                    continue;
                }
                for op in &self.functions[id].code {
                    match op {
                        Op::Call(callee) => functions.push(*callee),
                        Op::Get(id) | Op::Set(id) => targets.push(Target::Object(*id)),
                        Op::Undefined(name) => targets.push(Target::Undefined(name.clone())),
                        _ => targets.extend(op.address().map(|it| it.target.clone())),
                    }
                }
                continue;
            }
            match targets.pop() {
                Some(Target::Object(id)) if reach.objects.insert(id) => {
                    targets.extend(self.objects[id].pointers.iter().map(|it| it.1.target.clone()));
                }
                Some(Target::Function(id)) => {
                    reach.pointed_to.insert(id);
                    functions.push(id);
                }
                Some(Target::Slot(header)) => _ = reach.headers.insert(header),
                Some(Target::Undefined(name)) => _ = reach.undefined.insert(name),
                Some(Target::Object(_) | Target::Null) => {}
                None => return reach,
            }
        }
    }
}

impl Op {
    pub fn address(&self) -> Option<&Address> {
        match self {
            Self::Address(address) | Self::Access(Access { address, .. }) => Some(address),
            _ => None,
        }
    }

    pub fn address_mut(&mut self) -> Option<&mut Address> {
        match self {
            Self::Address(address) | Self::Access(Access { address, .. }) => Some(address),
            _ => None,
        }
    }
}
