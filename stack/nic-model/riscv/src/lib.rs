//! An RV32IMA core that counts cycles as the CV32E40P, PsPIN's core, takes them.
//!
//! It runs until it needs its surroundings, so that a simulator can interleave many cores.
//!
//! ```
//! use offpath_riscv::{Access, Core, Denied, Memory, Program, Stop};
//!
//! struct Nothing;
//! impl Memory for Nothing {
//!     fn reach(&mut self, _: u32, _: usize, _: Access, _: u64) -> Result<(&mut [u8], u64), Denied> {
//!         Err(Denied::Forbidden)
//!     }
//! }
//!
//! // li a0, 42; ecall
//! let program = Program::new(0x1000, &[0x02a0_0513_u32, 0x73].map(u32::to_le_bytes).concat());
//! let mut core = Core::new(0x1000, 0);
//! assert_eq!(core.run(&program, &mut Nothing, 100), Stop::Call);
//! assert_eq!((core.x[10], core.cycle), (42, 2));
//! ```
#![forbid(unsafe_code)]

mod decode;
mod execute;

pub use decode::Program;
pub use execute::Core;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// An atomic's read and write.
    Update,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denied {
    Forbidden,
    /// Others share this memory and have not yet reached this cycle.
    Early,
}

pub trait Memory {
    /// Exactly the `len` bytes at `address`, and the cycles that one access to them takes.
    fn reach(
        &mut self,
        address: u32,
        len: usize,
        access: Access,
        cycle: u64,
    ) -> Result<(&mut [u8], u64), Denied>;

    /// When the core has the instruction that it asks for in `cycle`.
    fn fetch(&mut self, _pc: u32, cycle: u64) -> u64 {
        cycle
    }
}

/// Why a core stopped. It has gone past the instruction only in the case of `Call`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// `ecall`.
    Call,
    /// Run it again once its cycle has come.
    Early,
    Deadline,
    /// There is no instruction at `pc`.
    OutsideProgram,
    IllegalInstruction,
    Forbidden(Access, u32),
}
