//! Writes a program as a WebAssembly module, and measures it.

use std::collections::HashMap;

use offpath_lambda_abi::{LambdaInfo, Metadata, frame};
use wasm_encoder::{
    CodeSection, ConstExpr, CustomSection, DataCountSection, DataSection, ElementSection, Elements,
    Encode, ExportKind, ExportSection, FunctionSection, GlobalSection, GlobalType, Instruction,
    MemorySection, MemoryType, Module, RefType, TableSection, TableType, TypeSection, ValType,
};
use wasmparser::{Parser, Payload, Validator};

use crate::layout::{Global, Layout, Place, STACK_TOP};
use crate::program::{Function, FunctionId, Object, Op, Program, Signature, Tier};
use crate::{Error, Step, stage};

const STACK_POINTER: u32 = 0;
const WASM_PAGE: u32 = 64 << 10;

pub(crate) struct Binary {
    pub wasm: Vec<u8>,
    pub lambdas: Vec<LambdaInfo>,
    pub globals: Vec<Global>,
}

pub(crate) fn emit(program: &Program) -> Binary {
    let mut layout = Layout::new(program);
    let program = &mut program.clone();
    let run = stage::add_run(program, &mut layout);
    let (init, segments) = stage::add_init(program, &layout);
    let order = program.reach(layout.table.iter().copied().chain([run, init])).functions;
    let indices = order.iter().copied().zip(0..).collect();
    let mut encoder = Encoder {
        program,
        layout: &layout,
        indices,
        types: HashMap::new(),
        section: TypeSection::new(),
    };

    let (mut functions, mut code) = (FunctionSection::new(), CodeSection::new());
    for function in order.iter().map(|id| &program.functions[*id]) {
        functions.function(encoder.type_index(&function.signature));
        code.function(&encoder.body(function));
    }
    let Encoder { indices, section: types, .. } = encoder;

    // Entry 0 stays empty, so that calling a null pointer traps.
    let size = layout.table.len() as u64 + 1;
    let mut tables = TableSection::new();
    tables.table(TableType {
        element_type: RefType::FUNCREF,
        table64: false,
        minimum: size,
        maximum: Some(size),
        shared: false,
    });
    let mut elements = ElementSection::new();
    if !layout.table.is_empty() {
        let entries = layout.table.iter().map(|id| indices[id]).collect();
        elements.active(None, &ConstExpr::i32_const(1), Elements::Functions(entries));
    }
    let mut exports = ExportSection::new();
    exports.export(frame::MEMORY, ExportKind::Memory, 0);
    exports.export(frame::STACK_POINTER, ExportKind::Global, STACK_POINTER);
    exports.export(frame::INIT, ExportKind::Func, indices[&init]);
    exports.export(frame::RUN, ExportKind::Func, indices[&run]);
    let mut data = DataSection::new();
    for segment in segments {
        data.passive(segment);
    }
    let metadata = Metadata { version: Metadata::VERSION, lambdas: describe(program, &layout) };

    let mut module = Module::new();
    module.section(&types).section(&functions).section(&tables).section(&memory());
    module.section(&globals(&layout)).section(&exports).section(&elements);
    module.section(&DataCountSection { count: data.len() }).section(&code).section(&data);
    module.section(&CustomSection {
        name: Metadata::SECTION.into(),
        data: metadata.to_section().into(),
    });
    Binary { wasm: module.finish(), lambdas: metadata.lambdas, globals: places(program) }
}

/// Only the stack. The sandbox adds what each lambda's globals need.
fn memory() -> MemorySection {
    let mut section = MemorySection::new();
    section.memory(MemoryType {
        minimum: STACK_TOP.div_ceil(WASM_PAGE).into(),
        maximum: None,
        memory64: false,
        shared: false,
        page_size_log2: None,
    });
    section
}

fn globals(layout: &Layout) -> GlobalSection {
    let mut section = GlobalSection::new();
    let mutable = |val_type| GlobalType { val_type, mutable: true, shared: false };
    section.global(mutable(ValType::I32), &ConstExpr::i32_const(STACK_TOP as i32));
    for scalar in layout.registers() {
        let zero = match scalar {
            ValType::I32 => ConstExpr::i32_const(0),
            ValType::F32 => ConstExpr::f32_const(0.0.into()),
            ValType::F64 => ConstExpr::f64_const(0.0.into()),
            _ => ConstExpr::i64_const(0),
        };
        section.global(mutable(scalar), &zero);
    }
    section
}

fn describe(program: &Program, layout: &Layout) -> Vec<LambdaInfo> {
    let lambdas = program.lambdas.iter().zip(&layout.memories);
    Vec::from_iter(lambdas.map(|(lambda, memory)| LambdaInfo {
        name: lambda.name.clone(),
        headers: lambda.headers.clone(),
        idempotent: lambda.idempotent,
        globals_end: memory.end,
    }))
}

fn places(program: &Program) -> Vec<Global> {
    let mut globals = Vec::new();
    for lambda in &program.lambdas {
        for (name, id) in &lambda.globals {
            let Object { size, tier, .. } = program.objects[*id];
            let place = match tier {
                Tier::Immediate => Place::Immediate,
                Tier::Register(_) => Place::Register,
                Tier::Near => Place::Near,
                Tier::Far => Place::Far,
            };
            globals.push(Global { lambda: lambda.name.clone(), name: name.clone(), size, place });
        }
    }
    globals
}

struct Encoder<'a> {
    program: &'a Program,
    layout: &'a Layout,
    indices: HashMap<FunctionId, u32>,
    types: HashMap<&'a Signature, u32>,
    section: TypeSection,
}

impl<'a> Encoder<'a> {
    fn type_index(&mut self, signature: &'a Signature) -> u32 {
        *self.types.entry(signature).or_insert_with(|| {
            self.section.ty().function(signature.params.clone(), signature.results.clone());
            self.section.len() - 1
        })
    }

    fn body(&mut self, function: &'a Function) -> wasm_encoder::Function {
        let mut code = Vec::new();
        for op in &function.code {
            let instruction = match op {
                Op::Plain { bytes, .. } => {
                    code.extend(bytes);
                    continue;
                }
                Op::Access(access) => {
                    code.extend(&access.head);
                    self.layout.value(&access.address).encode(&mut code);
                    code.extend(&access.tail);
                    continue;
                }
                Op::Const(value) => Instruction::I32Const(*value),
                Op::Address(address) => Instruction::I32Const(self.layout.value(address) as i32),
                Op::Call(id) => Instruction::Call(self.indices[id]),
                Op::CallIndirect(signature) => Instruction::CallIndirect {
                    type_index: self.type_index(signature),
                    table_index: 0,
                },
                Op::GetStackPointer => Instruction::GlobalGet(STACK_POINTER),
                Op::SetStackPointer => Instruction::GlobalSet(STACK_POINTER),
                Op::Get(id) => Instruction::GlobalGet(self.layout.register(self.program, *id)),
                Op::Set(id) => Instruction::GlobalSet(self.layout.register(self.program, *id)),
                Op::Undefined(name) => unreachable!("linking refuses {name}"),
            };
            instruction.encode(&mut code);
        }
        let mut body = wasm_encoder::Function::new(function.locals.iter().copied());
        body.raw(code);
        body
    }
}

impl Binary {
    /// Also checks that it is valid.
    pub fn measure(&self, name: &'static str) -> Result<Step, Error> {
        let mut step = Step { name, instructions: 0, functions: 0, bytes: self.wasm.len() };
        let mut count = || -> wasmparser::Result<()> {
            Validator::new().validate_all(&self.wasm)?;
            for payload in Parser::new(0).parse_all(&self.wasm) {
                if let Payload::CodeSectionEntry(body) = payload? {
                    step.functions += 1;
                    step.instructions += body.get_operators_reader()?.into_iter().count();
                }
            }
            Ok(())
        };
        count().map_err(|error| {
            let cure = "is a function of offpath_lambda.h declared again with other types?";
            Error::Input(format!("the program is not valid at the step `{name}`: {error}; {cure}"))
        })?;
        Ok(step)
    }
}
