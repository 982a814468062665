//! Reads a relocatable object file, as WebAssembly's tool conventions define it, into a program.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::ops::Range;

use offpath_lambda_abi::Header;
use wasm_encoder::ValType;
use wasmparser::{
    BlockType, ContType, Data, FrameKind, FuncType, FunctionBody, InitFunc, KnownCustom, Linking,
    ModuleArity, Operator, Parser, Payload, RefType, RelocationEntry, RelocationType, Segment,
    SubType, SymbolFlags, SymbolInfo, TypeRef,
};

use crate::program::{
    Access, Address, Function, FunctionId, Object, Op, Program, Signature, Target, Tier,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// `offpath_lambda.h` has these in front of a header's name.
const SLOT_PREFIX: &str = "offpath_slot_";
const CODE: u8 = 10;
const DATA: u8 = 11;

/// What a file offers to others.
#[derive(Default)]
pub(crate) struct Exports {
    pub symbols: HashMap<String, Address>,
    /// Those that are neither static nor weak, in the file's order.
    pub functions: Vec<(String, FunctionId)>,
    pub constructors: Vec<FunctionId>,
}

#[derive(Default)]
pub(crate) struct ObjectFile<'a> {
    file: &'a [u8],
    types: Vec<Signature>,
    imports: Vec<&'a str>,
    function_types: Vec<u32>,
    bodies: Vec<FunctionBody<'a>>,
    data: Vec<Data<'a>>,
    segments: Vec<Segment<'a>>,
    symbols: Vec<SymbolInfo<'a>>,
    constructors: Vec<InitFunc>,
    /// Of code and data, by their offset in the file.
    relocations: BTreeMap<usize, RelocationEntry>,
}

impl<'a> ObjectFile<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self> {
        let mut this = Self { file, ..Self::default() };
        let mut sections = Vec::new();
        for payload in Parser::new(0).parse_all(file) {
            let payload = payload?;
            sections.extend(payload.as_section());
            match payload {
                Payload::TypeSection(types) => {
                    for found in types.into_iter_err_on_gc_types() {
                        let found = found?;
                        let convert = |it: &[_]| it.iter().map(val_type).collect::<Result<_>>();
                        let (params, results) =
                            (convert(found.params())?, convert(found.results())?);
                        this.types.push(Signature { params, results });
                    }
                }
                Payload::ImportSection(imports) => {
                    for import in imports.into_imports() {
                        let import = import?;
                        match import.ty {
                            TypeRef::Func(_) => this.imports.push(import.name),
                            TypeRef::Global(_) if import.name != "__stack_pointer" => {
                                return Err(format!("it needs the global {}", import.name).into());
                            }
                            _ => {}
                        }
                    }
                }
                Payload::FunctionSection(types) => this.function_types = all(types)?,
                Payload::GlobalSection(_) => return Err("it has WebAssembly globals".into()),
                Payload::CodeSectionEntry(body) => this.bodies.push(body),
                Payload::DataSection(data) => this.data = all(data)?,
                Payload::CustomSection(section) => this.take(section.as_known(), &sections)?,
                _ => {}
            }
        }
        if this.data.len() != this.segments.len() {
            return Err("it does not describe all of its data".into());
        }
        this.constructors.sort_by_key(|it| it.priority);
        Ok(this)
    }

    fn take(&mut self, section: KnownCustom<'a>, before: &[(u8, Range<usize>)]) -> Result<()> {
        match section {
            KnownCustom::Linking(subsections) => {
                for subsection in subsections {
                    match subsection? {
                        Linking::SegmentInfo(segments) => self.segments = all(segments)?,
                        Linking::InitFuncs(functions) => self.constructors = all(functions)?,
                        Linking::SymbolTable(symbols) => self.symbols = all(symbols)?,
                        _ => {}
                    }
                }
            }
            KnownCustom::Reloc(reader) => {
                if let (CODE | DATA, section) = at(before, reader.section_index())? {
                    for entry in all(reader.entries())? {
                        self.relocations.insert(section.start + entry.offset as usize, entry);
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds a fresh copy of the file's code and data. What it does not define comes from `library`.
    pub fn append_to(&self, program: &mut Program, library: &Exports) -> Result<Exports> {
        let mut exports = Exports::default();
        let mut addresses = Vec::new();
        let mut names = HashMap::new();
        for symbol in &self.symbols {
            let (flags, name, defined) = match *symbol {
                SymbolInfo::Func { flags, index, name } => {
                    let name = name.map_or_else(|| at(&self.imports, index).copied(), Ok)?;
                    let own = (index as usize).checked_sub(self.imports.len());
                    (flags, name, own.map(|it| (Target::Function(program.functions.len() + it), 0)))
                }
                SymbolInfo::Data { flags, name, symbol } => {
                    names.extend(symbol.map(|it| (it.index as usize, name)));
                    let object = |index| Target::Object(program.objects.len() + index as usize);
                    (flags, name, symbol.map(|it| (object(it.index), it.offset as i32)))
                }
                _ => (SymbolFlags::BINDING_WEAK, "", None),
            };
            let is_weak = flags.contains(SymbolFlags::BINDING_WEAK);
            let Some((target, offset)) = defined else {
                addresses.push(resolve(name, is_weak, library));
                continue;
            };
            let address = Address { target, offset };
            if !flags.contains(SymbolFlags::BINDING_LOCAL) {
                exports.symbols.insert(name.into(), address.clone());
                if let (Target::Function(id), false) = (&address.target, is_weak) {
                    exports.functions.push((name.into(), *id));
                }
            }
            addresses.push(address);
        }
        exports.functions.sort_by_key(|(_, id)| *id);
        for constructor in &self.constructors {
            if let Target::Function(id) = at(&addresses, constructor.symbol_index)?.target {
                exports.constructors.push(id);
            }
        }

        for (body, index) in self.bodies.iter().zip(&self.function_types) {
            program.functions.push(self.function(body, *index, &addresses)?);
        }
        for (index, (data, segment)) in self.data.iter().zip(&self.segments).enumerate() {
            let name = names.get(&index).unwrap_or(&segment.name);
            program.objects.push(self.object(name, data, segment, &addresses)?);
        }
        Ok(exports)
    }

    fn object(
        &self,
        name: &str,
        data: &Data,
        segment: &Segment,
        addresses: &[Address],
    ) -> Result<Object> {
        let start = data.range.end - data.data.len();
        let mut pointers = Vec::new();
        for (place, entry) in self.relocations.range(start..data.range.end) {
            if !matches!(entry.ty, RelocationType::MemoryAddrI32 | RelocationType::TableIndexI32) {
                return Err(format!("{name} needs a relocation of type {:?}", entry.ty).into());
            }
            pointers.push(((place - start) as u32, relocate(entry, addresses)?));
        }
        let used = data.data.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        let hints = [("offpath.near.", Tier::Near), ("offpath.far.", Tier::Far)];
        Ok(Object {
            name: name.into(),
            size: data.data.len() as u32,
            align: 1u32.checked_shl(segment.alignment).ok_or("an alignment is too large")?,
            bytes: data.data[..used].into(),
            pointers,
            is_constant: segment.name.starts_with(".rodata"),
            hint: hints.iter().find(|it| segment.name.starts_with(it.0)).map(|it| it.1),
            tier: Tier::Near,
        })
    }

    fn function(
        &self,
        body: &FunctionBody,
        type_index: u32,
        addresses: &[Address],
    ) -> Result<Function> {
        let locals = all(body.get_locals_reader()?)?;
        let locals = locals.iter().map(|(count, it)| Ok((*count, val_type(it)?)));
        let mut code = Vec::new();
        let mut reader = body.get_operators_reader()?;
        while !reader.eof() {
            let (operator, start) = reader.read_with_offset()?;
            code.push(self.op(&operator, start..reader.original_position(), addresses)?);
        }
        let signature = at(&self.types, type_index)?.clone();
        Ok(Function { signature, locals: locals.collect::<Result<_>>()?, code })
    }

    fn op(&self, operator: &Operator, span: Range<usize>, addresses: &[Address]) -> Result<Op> {
        let arity = operator.operator_arity(&NoModule);
        let relocation = self.relocations.range(span.clone()).next();
        Ok(match (operator, relocation) {
            (Operator::CallIndirect { type_index, .. }, _) => {
                Op::CallIndirect(at(&self.types, *type_index)?.clone())
            }
            (Operator::GlobalGet { .. }, _) => Op::GetStackPointer,
            (Operator::GlobalSet { .. }, _) => Op::SetStackPointer,
            (Operator::I32Const { value }, None) => Op::Const(*value),
            (Operator::I32Const { .. }, Some((_, entry))) => {
                Op::Address(relocate(entry, addresses)?)
            }
            (Operator::Call { .. }, Some((_, entry))) => match relocate(entry, addresses)?.target {
                Target::Function(id) => Op::Call(id),
                Target::Undefined(name) => Op::Undefined(name),
                _ => wasm_encoder::Instruction::Unreachable.into(),
            },
            (Operator::Unreachable, _) => wasm_encoder::Instruction::Unreachable.into(),
            (_, None) => Op::Plain { bytes: self.file[span].into(), arity },
            (_, Some((&place, entry))) if entry.ty == RelocationType::MemoryAddrLeb => {
                let arity = arity.ok_or("an address is in an instruction that cannot have one")?;
                Op::Access(Access {
                    address: relocate(entry, addresses)?,
                    head: self.file[span.start..place].into(),
                    tail: self.file[place + entry.ty.extent()..span.end].into(),
                    is_store: arity.1 == 0,
                    arity,
                    scalar: scalar(operator),
                })
            }
            (_, Some((_, entry))) => {
                return Err(format!("its code needs a relocation of type {:?}", entry.ty).into());
            }
        })
    }
}

fn resolve(name: &str, is_weak: bool, library: &Exports) -> Address {
    if let Some(address) = library.symbols.get(name) {
        return address.clone();
    }
    let header =
        Header::ALL.into_iter().find(|it| name.strip_prefix(SLOT_PREFIX) == Some(it.name()));
    let target = match header {
        Some(header) => Target::Slot(header),
        None if is_weak => Target::Null,
        None => Target::Undefined(name.into()),
    };
    Address { target, offset: 0 }
}

fn relocate(entry: &RelocationEntry, addresses: &[Address]) -> Result<Address> {
    let Address { target, offset } = at(addresses, entry.index)?.clone();
    Ok(Address { target, offset: offset.wrapping_add(entry.addend as i32) })
}

fn scalar(operator: &Operator) -> Option<ValType> {
    match operator {
        Operator::I32Load { .. } | Operator::I32Store { .. } => Some(ValType::I32),
        Operator::I64Load { .. } | Operator::I64Store { .. } => Some(ValType::I64),
        Operator::F32Load { .. } | Operator::F32Store { .. } => Some(ValType::F32),
        Operator::F64Load { .. } | Operator::F64Store { .. } => Some(ValType::F64),
        _ => None,
    }
}

fn val_type(found: &wasmparser::ValType) -> Result<ValType> {
    Ok(match found {
        wasmparser::ValType::I32 => ValType::I32,
        wasmparser::ValType::I64 => ValType::I64,
        wasmparser::ValType::F32 => ValType::F32,
        wasmparser::ValType::F64 => ValType::F64,
        wasmparser::ValType::V128 => ValType::V128,
        wasmparser::ValType::Ref(_) => return Err("it uses reference types".into()),
    })
}

fn all<T>(items: impl IntoIterator<Item = wasmparser::Result<T>>) -> Result<Vec<T>> {
    Ok(items.into_iter().collect::<wasmparser::Result<_>>()?)
}

fn at<T>(items: &[T], index: u32) -> Result<&T> {
    Ok(items.get(index as usize).ok_or("an index is out of range")?)
}

/// Knows nothing, so that only the instructions whose arity is fixed have one.
struct NoModule;

impl ModuleArity for NoModule {
    fn sub_type_at(&self, _: u32) -> Option<&SubType> {
        None
    }

    fn tag_type_arity(&self, _: u32) -> Option<(u32, u32)> {
        None
    }

    fn type_index_of_function(&self, _: u32) -> Option<u32> {
        None
    }

    fn func_type_of_cont_type(&self, _: &ContType) -> Option<&FuncType> {
        None
    }

    fn sub_type_of_ref_type(&self, _: &RefType) -> Option<&SubType> {
        None
    }

    fn control_stack_height(&self) -> u32 {
        1
    }

    fn label_block(&self, _: u32) -> Option<(BlockType, FrameKind)> {
        None
    }

    fn block_type_arity(&self, _: BlockType) -> Option<(u32, u32)> {
        None
    }
}
