//! Cycle counts against the CV32E40P's manual. `tests/nic_model/test_sim_kernels.py` checks
//! results, with code that clang has compiled.

use offpath_riscv::{Access, Core, Denied, Memory, Program, Stop};

struct Ram([u8; 16]);

impl Memory for Ram {
    fn reach(
        &mut self,
        at: u32,
        len: usize,
        _: Access,
        _: u64,
    ) -> Result<(&mut [u8], u64), Denied> {
        Ok((self.0.get_mut(at as usize..at as usize + len).ok_or(Denied::Forbidden)?, 1))
    }
}

/// Runs with 1 in a1.
fn run(words: &[u32]) -> (Stop, u64) {
    let code: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut core = Core::new(0, 0);
    core.x[11] = 1;
    (core.run(&Program::new(0, &code), &mut Ram([0; 16]), 1000), core.cycle)
}

#[test]
fn instructions_take_the_manuals_cycles() {
    let cases: [(&str, &[u32], u64); 12] = [
        ("add a0, a0, a1", &[0x00b5_0533], 1),
        ("mul a0, a0, a1", &[0x02b5_0533], 1),
        ("mulh a0, a0, a1", &[0x02b5_1533], 5),
        ("divu a0, a0, a1", &[0x02b5_5533], 34),
        ("divu a0, a0, zero", &[0x0205_5533], 35),
        ("beq zero, zero, +4", &[0x0000_0263], 3),
        ("bne zero, zero, +4", &[0x0000_1263], 1),
        ("j +4", &[0x0040_006f], 2),
        ("li a0, 8; jr a0", &[0x0080_0513, 0x0005_0067], 4),
        ("lw a0, 1(zero)", &[0x0010_2503], 2),
        ("lw a0, 0(zero); add a0, a0, a1", &[0x0000_2503, 0x00b5_0533], 3),
        ("lw a2, 0(zero); add a0, a0, a1", &[0x0000_2603, 0x00b5_0533], 2),
    ];
    for (text, words, cycles) in cases {
        assert_eq!(run(words), (Stop::OutsideProgram, cycles), "{text}");
    }
}

#[test]
fn a_core_stops_at_what_it_may_not_do() {
    // j .
    assert_eq!(run(&[0x0000_006f]), (Stop::Deadline, 1000));
    // sw zero, 16(zero)
    assert_eq!(run(&[0x0000_2823]).0, Stop::Forbidden(Access::Write, 16));
    // amoadd.w zero, zero, (a1)
    assert_eq!(run(&[0x0005_a02f]).0, Stop::Forbidden(Access::Update, 1));
    // ebreak
    assert_eq!(run(&[0x0010_0073]).0, Stop::IllegalInstruction);
}
