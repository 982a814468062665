//! One lambda with its memory.

use std::sync::atomic::{AtomicU32, Ordering};

use offpath_lambda_abi::frame::{self, Placed};
use offpath_lambda_abi::{Fault, Lambda, LambdaInfo, Limits, LoadError, Outcome, Request};
use wasmtime::{
    Global, Memory, Module, Store, StoreLimits, StoreLimitsBuilder, Trap, TypedFunc, Val,
};

use crate::footprint::{self, Footprint};

const WASM_PAGE: usize = 64 << 10;
/// So that no address or size in a lambda's memory overflows 32 bits.
const MAX_MEMORY: usize = (4 << 30) - WASM_PAGE;
/// The most functions whose address a program may take.
const MAX_TABLE: usize = 1 << 16;
/// For giving globals their first values, which a low limit on requests must not prevent.
const START_CYCLES: u64 = 1_000_000_000;

const CACHE_LINE: u32 = 64;
/// Memories start on a page. If all frames were at the same offset in theirs, a thousand lambdas
/// would compete for a few sets of the cache. So frames begin at this many different lines.
const COLOURS: u32 = 40;
static NEXT_COLOUR: AtomicU32 = AtomicU32::new(0);
/// Roughly what a small run touches of a store, and of its globals or its payload and reply.
const STORE_BYTES: usize = 1024;
const NEAR_BYTES: usize = 256;

pub(crate) struct Instance {
    footprint: Footprint,
    store: Store<StoreLimits>,
    run: TypedFunc<(u32, u32), u32>,
    memory: Memory,
    cycles: u64,
    index: u32,
    frame: u32,
    reads_packet: bool,
    stack_pointer: Global,
    stack_top: Val,
}

impl Instance {
    pub fn new(
        module: &Module,
        index: u32,
        info: &LambdaInfo,
        limits: Limits,
    ) -> Result<Self, LoadError> {
        let most = limits.memory.min(MAX_MEMORY);
        let first_line = u64::from(info.globals_end).next_multiple_of(CACHE_LINE.into());
        let least = module.get_export(frame::MEMORY).and_then(|it| Some(it.memory()?.minimum()));
        let least = least.ok_or_else(|| lacks(frame::MEMORY))? * WASM_PAGE as u64;
        // With the last colour, so that whether a lambda fits does not depend on which it gets.
        let frame_end = first_line + u64::from(COLOURS * CACHE_LINE) + frame::PAYLOAD_OFFSET as u64;
        let needed = frame_end.next_multiple_of(WASM_PAGE as u64).max(least);
        if needed > most as u64 {
            return Err(LoadError::Memory { needed, limit: most });
        }

        let bounds =
            StoreLimitsBuilder::new().memory_size(most).table_elements(MAX_TABLE).tables(1);
        let mut store = Store::new(module.engine(), bounds.build());
        store.limiter(|bounds| bounds);
        store.set_fuel(START_CYCLES).map_err(failed)?;
        let instance = wasmtime::Instance::new(&mut store, module, &[]).map_err(failed)?;
        let memory = instance.get_memory(&mut store, frame::MEMORY).expect("its type was read");
        let init = instance.get_typed_func::<u32, ()>(&mut store, frame::INIT);
        let init = init.map_err(|_| lacks(frame::INIT))?;
        let run = instance.get_typed_func(&mut store, frame::RUN).map_err(|_| lacks(frame::RUN))?;
        let stack_pointer = instance.get_global(&mut store, frame::STACK_POINTER);
        let stack_pointer = stack_pointer.ok_or_else(|| lacks(frame::STACK_POINTER))?;
        let stack_top = stack_pointer.get(&mut store);
        stack_pointer.set(&mut store, stack_top).map_err(|_| lacks(frame::STACK_POINTER))?;

        let colour = NEXT_COLOUR.fetch_add(1, Ordering::Relaxed) % COLOURS;
        let mut lambda = Self {
            footprint: Footprint::default(),
            store,
            run,
            memory,
            cycles: limits.cycles,
            index,
            frame: first_line as u32 + colour * CACHE_LINE,
            reads_packet: info.reads_packet(),
            stack_pointer,
            stack_top,
        };
        lambda.grow_to(needed as usize).map_err(failed)?;
        init.call(&mut lambda.store, index).map_err(|error| {
            LoadError::Start(format!("while its globals were set up, {}", classify(&error)))
        })?;
        lambda.footprint = lambda.survey(module, first_line as usize);
        Ok(lambda)
    }

    /// Its code, its store, the end of its globals and its frame.
    fn survey(&self, module: &Module, globals_end: usize) -> Footprint {
        let (code, base) = (module.text().as_ptr_range(), self.memory.data_ptr(&self.store).addr());
        // wasmtime keeps our data last in the store, and allocates the instance soon after.
        let store_end = std::ptr::from_ref(self.store.data()).addr();
        let (globals_end, frame) = (base + globals_end, base + self.frame as usize);
        Footprint::new([
            code.start.addr()..code.end.addr(),
            store_end - STORE_BYTES..store_end + STORE_BYTES / 2,
            globals_end - NEAR_BYTES..globals_end,
            frame..frame + frame::PAYLOAD_OFFSET + NEAR_BYTES,
        ])
    }

    /// Memory starts small. That way a wild address traps, and no lambda is given a huge page.
    #[cold]
    fn grow_to(&mut self, size: usize) -> wasmtime::Result<u64> {
        let missing = size.saturating_sub(self.memory.data_size(&self.store));
        self.memory.grow(&mut self.store, missing.div_ceil(WASM_PAGE) as u64)
    }

    #[inline]
    fn deliver(&mut self, request: &Request<'_>) -> Result<(), Fault> {
        let placed = Placed::new(request, self.frame, self.reads_packet)?;
        let mut memory = self.memory.data_mut(&mut self.store);
        if placed.end() > memory.len() {
            self.grow_to(placed.end()).map_err(|_| Fault::TooLarge)?;
            memory = self.memory.data_mut(&mut self.store);
        }
        placed.write(memory);
        Ok(())
    }

    #[cold]
    fn recover(&mut self, error: &wasmtime::Error) -> Fault {
        self.stack_pointer.set(&mut self.store, self.stack_top).expect("it was set at the start");
        match classify(error) {
            Fault::Trap if frame::read(self.memory.data(&self.store), self.frame).is_too_large => {
                Fault::TooLarge
            }
            fault => fault,
        }
    }
}

impl Lambda for Instance {
    fn prefetch(&self, is_next: bool) {
        let own = std::ptr::from_ref(self).addr();
        if is_next {
            self.footprint.fetch()
        } else {
            footprint::fetch(own..own + size_of::<Self>())
        }
    }

    fn run(&mut self, request: &Request<'_>) -> Outcome<'_> {
        if let Err(fault) = self.deliver(request) {
            return Outcome { verdict: Err(fault), cycles: 0 };
        }
        self.store.set_fuel(self.cycles).expect("fuel is on");
        let action = self.run.call(&mut self.store, (self.index, self.frame));
        let cycles = self.cycles - self.store.get_fuel().expect("fuel is on");
        let verdict = match action {
            Ok(action) => frame::verdict(self.memory.data(&self.store), self.frame, action),
            Err(error) => Err(self.recover(&error)),
        };
        Outcome { verdict, cycles }
    }
}

fn classify(error: &wasmtime::Error) -> Fault {
    match error.downcast_ref() {
        Some(Trap::OutOfFuel) => Fault::CycleLimit,
        Some(Trap::MemoryOutOfBounds | Trap::TableOutOfBounds | Trap::StackOverflow) => {
            Fault::OutOfBounds
        }
        _ => Fault::Trap,
    }
}

fn lacks(export: &str) -> LoadError {
    LoadError::Invalid(format!("its export `{export}` is missing or has the wrong type"))
}

fn failed(error: wasmtime::Error) -> LoadError {
    LoadError::Start(format!("{error:#}"))
}
