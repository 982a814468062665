use std::convert::Infallible;

use crate::decode::{Instruction, Op};
use crate::{Access, Denied, Memory, Program, Stop};

// From "Cycle counts per instruction type" in the CV32E40P User Manual. All else takes one cycle.
const JUMP_CYCLES: u64 = 2;
const TAKEN_BRANCH_CYCLES: u64 = 3;
const UPPER_MULTIPLY_CYCLES: u64 = 5;
/// Plus one for each leading zero of the divisor.
const DIVIDE_CYCLES: u64 = 3;

#[derive(Clone, Debug)]
pub struct Core {
    pub x: [u32; 32],
    pub pc: u32,
    /// When the next instruction can start.
    pub cycle: u64,
    pub retired: u64,
    /// A bit for the register that the last instruction wrote, and the same if it was a load.
    written: u32,
    loaded: u32,
    /// The address and value of the last `lr.w`. `sc.w` succeeds if the value is still there.
    reserved: Option<(u32, u32)>,
}

fn reach(
    memory: &mut impl Memory,
    address: u32,
    len: usize,
    access: Access,
    cycle: u64,
) -> Result<(&mut [u8], u64), Stop> {
    match memory.reach(address, len, access, cycle) {
        Ok((bytes, cycles)) if address as usize % 4 + len > 4 => Ok((bytes, 2 * cycles)),
        Ok(reached) => Ok(reached),
        Err(Denied::Early) => Err(Stop::Early),
        Err(Denied::Forbidden) => Err(Stop::Forbidden(access, address)),
    }
}

fn combine(funct5: u32, old: u32, operand: u32) -> u32 {
    match funct5 {
        0 => old.wrapping_add(operand),
        1 => operand,
        4 => old ^ operand,
        8 => old | operand,
        12 => old & operand,
        16 => (old as i32).min(operand as i32) as u32,
        20 => (old as i32).max(operand as i32) as u32,
        24 => old.min(operand),
        _ => old.max(operand),
    }
}

impl Core {
    pub fn new(pc: u32, cycle: u64) -> Self {
        Self { x: [0; 32], pc, cycle, retired: 0, written: 0, loaded: 0, reserved: None }
    }

    /// Starts no instruction in or after the cycle `deadline`.
    pub fn run(&mut self, program: &Program, memory: &mut impl Memory, deadline: u64) -> Stop {
        let Err(stop) = (|| -> Result<Infallible, Stop> {
            loop {
                let instruction = program.fetch(self.pc).ok_or(Stop::OutsideProgram)?;
                if self.cycle >= deadline {
                    return Err(Stop::Deadline);
                }
                self.cycle = memory.fetch(self.pc, self.cycle);
                self.step(instruction, memory)?;
            }
        })();
        stop
    }

    #[inline(always)]
    fn step(&mut self, it: &Instruction, memory: &mut impl Memory) -> Result<(), Stop> {
        let (a, b) = (self.x[usize::from(it.rs1 % 32)], self.x[usize::from(it.rs2 % 32)]);
        let (operand, address) = (b.wrapping_add(it.immediate), a.wrapping_add(it.immediate));
        let (signed_a, signed_b) = (a as i32, b as i32);
        let (now, following) = (self.cycle, self.pc.wrapping_add(4));
        let mut stalls = (self.loaded >> it.rs1 | self.loaded >> it.rs2) & 1;
        let (mut next, mut is_load) = (following, false);

        let mut branch = |is_taken| {
            next = if is_taken { it.immediate } else { following };
            (0, if is_taken { TAKEN_BRANCH_CYCLES } else { 1 })
        };
        let upper = |product: i64| ((product >> 32) as u32, UPPER_MULTIPLY_CYCLES);
        let divided = |value: u32| (value, DIVIDE_CYCLES + u64::from(b.leading_zeros()));
        macro_rules! load {
            ($kind:ty) => {{
                let len = size_of::<$kind>();
                let (bytes, cycles) = reach(memory, address, len, Access::Read, now)?;
                is_load = true;
                (<$kind>::from_le_bytes((&*bytes).try_into().unwrap()) as u32, cycles)
            }};
        }
        macro_rules! store {
            ($len:literal) => {{
                let (bytes, cycles) = reach(memory, address, $len, Access::Write, now)?;
                bytes.copy_from_slice(&b.to_le_bytes()[..$len]);
                (0, cycles)
            }};
        }

        let (value, cycles) = match it.op {
            Op::Constant => (it.immediate, 1),
            Op::Jal => {
                next = it.immediate;
                (following, JUMP_CYCLES)
            }
            Op::Jalr => {
                next = address & !1;
                stalls += self.written >> it.rs1 & 1;
                (following, JUMP_CYCLES)
            }
            Op::Beq => branch(a == b),
            Op::Bne => branch(a != b),
            Op::Blt => branch(signed_a < signed_b),
            Op::Bge => branch(signed_a >= signed_b),
            Op::Bltu => branch(a < b),
            Op::Bgeu => branch(a >= b),
            Op::Lb => load!(i8),
            Op::Lh => load!(i16),
            Op::Lw => load!(i32),
            Op::Lbu => load!(u8),
            Op::Lhu => load!(u16),
            Op::Sb => store!(1),
            Op::Sh => store!(2),
            Op::Sw => store!(4),
            Op::Add => (a.wrapping_add(operand), 1),
            Op::Sub => (a.wrapping_sub(b), 1),
            Op::Sll => (a.wrapping_shl(operand), 1),
            Op::Slt => ((signed_a < operand as i32).into(), 1),
            Op::Sltu => ((a < operand).into(), 1),
            Op::Xor => (a ^ operand, 1),
            Op::Srl => (a.wrapping_shr(operand), 1),
            Op::Sra => (signed_a.wrapping_shr(operand) as u32, 1),
            Op::Or => (a | operand, 1),
            Op::And => (a & operand, 1),
            Op::Mul => (a.wrapping_mul(b), 1),
            Op::Mulh => upper(i64::from(signed_a) * i64::from(signed_b)),
            Op::Mulhsu => upper(i64::from(signed_a) * i64::from(b)),
            Op::Mulhu => upper((u64::from(a) * u64::from(b)) as i64),
            Op::Div if b == 0 => divided(u32::MAX),
            Op::Div => divided(signed_a.wrapping_div(signed_b) as u32),
            Op::Divu => divided(a.checked_div(b).unwrap_or(u32::MAX)),
            Op::Rem if b == 0 => divided(a),
            Op::Rem => divided(signed_a.wrapping_rem(signed_b) as u32),
            Op::Remu => divided(a.checked_rem(b).unwrap_or(a)),
            Op::Lr | Op::Sc | Op::Amo => {
                is_load = true;
                self.atomic(it, a, b, memory)?
            }
            Op::Ecall => (0, 1),
            Op::Illegal => return Err(Stop::IllegalInstruction),
        };
        self.x[usize::from(it.rd % 32)] = value;
        self.x[0] = 0;
        self.written = 1 << it.rd & !1;
        self.loaded = if is_load { self.written } else { 0 };
        self.pc = next;
        self.cycle = now + cycles + u64::from(stalls);
        self.retired += 1;
        if it.op == Op::Ecall { Err(Stop::Call) } else { Ok(()) }
    }

    #[inline(always)]
    fn atomic(
        &mut self,
        it: &Instruction,
        address: u32,
        operand: u32,
        memory: &mut impl Memory,
    ) -> Result<(u32, u64), Stop> {
        let access = if it.op == Op::Lr { Access::Read } else { Access::Update };
        if !address.is_multiple_of(4) {
            return Err(Stop::Forbidden(access, address));
        }
        let (bytes, cycles) = reach(memory, address, 4, access, self.cycle)?;
        let old = u32::from_le_bytes((&*bytes).try_into().unwrap());
        let (new, result) = match it.op {
            Op::Lr => {
                self.reserved = Some((address, old));
                return Ok((old, cycles));
            }
            Op::Sc if self.reserved.take() == Some((address, old)) => (operand, 0),
            Op::Sc => (old, 1),
            _ => (combine(it.immediate, old, operand), old),
        };
        bytes.copy_from_slice(&new.to_le_bytes());
        Ok((result, cycles))
    }
}
