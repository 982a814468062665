//! Generates the two functions that the sandbox calls: the match stage, and a lambda's set-up.

use offpath_lambda_abi::frame::Frame;
use wasm_encoder::{BlockType, Instruction, ValType};

use crate::layout::Layout;
use crate::program::{Address, Dispatch, FunctionId, Lambda, Op, Program, Signature, Target, Tier};

/// The parameters of both functions.
const LAMBDA: u32 = 0;
const FRAME: u32 = 1;

/// `(lambda, frame) -> action`. It may add functions to the layout's table.
pub(crate) fn add_run(program: &mut Program, layout: &mut Layout) -> FunctionId {
    let mut code = parse(program.common_parser.iter().copied(), FRAME);
    match program.dispatch {
        Dispatch::Branches => {
            let arms = Vec::from_iter(program.lambdas.iter().map(|it| parse_and_call(it, FRAME)));
            branch(&arms, 0, BlockType::Result(ValType::I32), &mut code);
        }
        Dispatch::Table => {
            let signature = Signature::of_i32(1, 1);
            let first = Target::Function(program.functions.len());
            for index in 0..program.lambdas.len() {
                let mut stage = parse_and_call(&program.lambdas[index], 0);
                stage.push(Instruction::End.into());
                layout.table.push(program.add(signature.clone(), stage));
            }
            code.extend([
                Instruction::LocalGet(FRAME).into(),
                Instruction::LocalGet(LAMBDA).into(),
                Op::Address(Address { target: first, offset: 0 }),
                Instruction::I32Add.into(),
                Op::CallIndirect(signature),
            ]);
        }
    }
    code.push(Instruction::End.into());
    program.add(Signature::of_i32(2, 1), code)
}

/// `(lambda)`. Also gives the passive data segments that it copies from.
pub(crate) fn add_init(program: &mut Program, layout: &Layout) -> (FunctionId, Vec<Vec<u8>>) {
    let (mut arms, mut segments) = (Vec::new(), Vec::new());
    for (lambda, memory) in program.lambdas.iter().zip(&layout.memories) {
        let mut arm = Vec::new();
        for (address, bytes) in layout.image(program, memory) {
            let copy = Instruction::MemoryInit { mem: 0, data_index: segments.len() as u32 };
            let length = Op::Const(bytes.len() as i32);
            arm.extend([Op::Const(address as i32), Op::Const(0), length, copy.into()]);
            segments.push(bytes);
        }
        for &id in &memory.objects {
            let object = &program.objects[id];
            if let (Tier::Register(scalar), false) = (object.tier, object.bytes.is_empty()) {
                arm.extend([object.first_value(scalar), Op::Set(id)]);
            }
        }
        arm.extend(lambda.constructors.iter().map(|id| Op::Call(*id)));
        arms.push(arm);
    }
    let mut code = Vec::new();
    branch(&arms, 0, BlockType::Empty, &mut code);
    code.push(Instruction::End.into());
    (program.add(Signature::of_i32(1, 0), code), segments)
}

fn parse(states: impl Iterator<Item = FunctionId>, frame: u32) -> Vec<Op> {
    states.flat_map(|state| [Instruction::LocalGet(frame).into(), Op::Call(state)]).collect()
}

fn parse_and_call(lambda: &Lambda, frame: u32) -> Vec<Op> {
    let mut code = parse(lambda.parser.iter().map(|(_, state)| *state), frame);
    code.extend([
        Instruction::LocalGet(frame).into(),
        Op::Const(Frame::SIZE as i32),
        Instruction::I32Add.into(),
        Instruction::LocalGet(frame).into(),
        Op::Call(lambda.entry),
    ]);
    code
}

/// Chooses among the arms of the lambdas from `first` on by halving, so that a program of a
/// thousand takes ten comparisons.
fn branch(arms: &[Vec<Op>], first: usize, result: BlockType, code: &mut Vec<Op>) {
    if arms.iter().all(|arm| *arm == arms[0]) {
        return code.extend_from_slice(&arms[0]);
    }
    let (low, high) = arms.split_at(arms.len() / 2);
    let middle = first + low.len();
    code.extend([Instruction::LocalGet(LAMBDA).into(), Op::Const(middle as i32)]);
    code.extend([Instruction::I32LtU, Instruction::If(result)].map(Op::from));
    branch(low, first, result, code);
    code.push(Instruction::Else.into());
    branch(high, middle, result, code);
    code.push(Instruction::End.into());
}
