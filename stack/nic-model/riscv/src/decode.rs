//! Instructions are decoded once, since code cannot be written to.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub(crate) enum Op {
    Constant, Jal, Jalr,
    Beq, Bne, Blt, Bge, Bltu, Bgeu,
    Lb, Lh, Lw, Lbu, Lhu, Sb, Sh, Sw,
    Add, Sub, Sll, Slt, Sltu, Xor, Srl, Sra, Or, And,
    Mul, Mulh, Mulhsu, Mulhu, Div, Divu, Rem, Remu,
    Lr, Sc, Amo,
    Ecall, Illegal,
}

/// Fields that an instruction lacks are 0, so the second operand is always `x[rs2] + immediate`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction {
    pub op: Op,
    pub rd: u8,
    pub rs1: u8,
    pub rs2: u8,
    /// For jumps and branches, the target. For an AMO, its `funct5`.
    pub immediate: u32,
}

#[derive(Debug)]
pub struct Program {
    base: u32,
    instructions: Vec<Instruction>,
}

impl Program {
    /// `code` is what lies at the address `base`.
    pub fn new(base: u32, code: &[u8]) -> Self {
        let words = code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        let placed = words.zip((base..).step_by(4));
        Self { base, instructions: placed.map(|(word, pc)| decode(word, pc)).collect() }
    }

    #[inline]
    pub(crate) fn fetch(&self, pc: u32) -> Option<&Instruction> {
        // The rotation turns a misaligned address into a huge index.
        self.instructions.get(pc.wrapping_sub(self.base).rotate_right(2) as usize)
    }
}

fn decode(word: u32, pc: u32) -> Instruction {
    use Op::*;
    const ALU: [Op; 8] = [Add, Sll, Slt, Sltu, Xor, Srl, Or, And];
    const MULTIPLY: [Op; 8] = [Mul, Mulh, Mulhsu, Mulhu, Div, Divu, Rem, Remu];
    const BRANCH: [Op; 8] = [Beq, Bne, Illegal, Illegal, Blt, Bge, Bltu, Bgeu];
    const LOAD: [Op; 8] = [Lb, Lh, Lw, Illegal, Lbu, Lhu, Illegal, Illegal];
    const STORE: [Op; 3] = [Sb, Sh, Sw];

    let bits = |high: u32, low: u32| (word >> low) & ((1 << (high - low + 1)) - 1);
    let sign_from = |bit: u32| ((word as i32 >> 31) as u32) << bit;
    let (rd, rs1, rs2) = (bits(11, 7), bits(19, 15), bits(24, 20));
    let (funct3, funct7) = (bits(14, 12) as usize, bits(31, 25));
    let immediate = sign_from(11) | bits(30, 20);
    let upper = word & !0xfff;

    let (op, rd, rs1, rs2, immediate) = match (bits(6, 0), funct3, funct7) {
        (0x37, ..) => (Constant, rd, 0, 0, upper),
        (0x17, ..) => (Constant, rd, 0, 0, pc.wrapping_add(upper)),
        (0x6f, ..) => {
            let low = bits(19, 12) << 12 | bits(20, 20) << 11 | bits(30, 21) << 1;
            (Jal, rd, 0, 0, pc.wrapping_add(sign_from(20) | low))
        }
        (0x67, 0, _) => (Jalr, rd, rs1, 0, immediate),
        (0x63, ..) => {
            let low = bits(7, 7) << 11 | bits(30, 25) << 5 | bits(11, 8) << 1;
            (BRANCH[funct3], 0, rs1, rs2, pc.wrapping_add(sign_from(12) | low))
        }
        (0x03, ..) => (LOAD[funct3], rd, rs1, 0, immediate),
        (0x23, 0..3, _) => (STORE[funct3], 0, rs1, rs2, immediate & !31 | rd),
        (0x13, 5, 0x20) => (Sra, rd, rs1, 0, rs2),
        (0x13, 1 | 5, 1..) => (Illegal, 0, 0, 0, 0),
        (0x13, ..) => (ALU[funct3], rd, rs1, 0, immediate),
        (0x33, _, 0) => (ALU[funct3], rd, rs1, rs2, 0),
        (0x33, _, 1) => (MULTIPLY[funct3], rd, rs1, rs2, 0),
        (0x33, 0, 0x20) => (Sub, rd, rs1, rs2, 0),
        (0x33, 5, 0x20) => (Sra, rd, rs1, rs2, 0),
        (0x2f, 2, _) => match funct7 >> 2 {
            2 => (Lr, rd, rs1, 0, 0),
            3 => (Sc, rd, rs1, rs2, 0),
            kind if kind == 1 || kind % 4 == 0 => (Amo, rd, rs1, rs2, kind),
            _ => (Illegal, 0, 0, 0, 0),
        },
        // Accesses happen in order, so a fence has nothing to wait for.
        (0x0f, 0, _) => (Constant, 0, 0, 0, 0),
        _ if word == 0x73 => (Ecall, 0, 0, 0, 0),
        _ => (Illegal, 0, 0, 0, 0),
    };
    Instruction { op, rd: rd as u8, rs1: rs1 as u8, rs2: rs2 as u8, immediate }
}
