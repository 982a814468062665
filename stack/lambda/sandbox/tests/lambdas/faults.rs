//! A lambda that goes wrong fails one request, and harms nothing else.

use std::sync::LazyLock;

use offpath_lambda_abi::{Answer, LoadError};

use super::*;

static PROGRAM: LazyLock<Box<dyn Program>> = LazyLock::new(|| {
    load(&compile(
        r#"
        static uint64_t runs;
        static volatile int zero;
        static char secret[16];
        char large[1 << 20];

        __attribute__((noinline)) static int wide(int depth) {
            volatile char room[4096];
            room[zero] = depth;
            return zero ? 0 : wide(depth + 1) + room[zero];
        }
        __attribute__((noinline)) static int deep(int depth) {
            return zero ? 0 : deep(depth + 1) / (zero + depth);
        }

        LAMBDA(unruly) {
            volatile char room[1024];
            room[zero] = 0;
            runs++;
            switch (data->payload.size ? data->payload.data[0] : 0) {
            case 'l': for (;;) room[zero] = 1;
            case 'c': for (;;) memset((char *)room, zero, sizeof room - zero);
            case 't': __builtin_trap();
            case 'd': return 7 / zero;
            case 'n': return ((int (*)(void))(uintptr_t)zero)();
            case 'r': return *(volatile char *)0x7fff0000;
            case 'w': *(volatile char *)(1 << 30) = 1; break;
            case 'i': return secret[zero + 10000000];
            case 's': return wide(1);
            case 'e': return deep(1);
            case 'p': data->reply = (uint8_t *)0xfffffff0; data->reply_size = 64; return 0;
            case 'h': reply_extend(data, (4 << 20) + 1); break;
            case 'o': reply_text(data, "x"); reply_extend(data, -1); break;
            case 'v': return 99;
            case 'a': return RETURN_ASK;
            case 'u': data->status = 65536 + 200; break;
            case 'y': reply_content_type(data, "a\r\nSet-Cookie: b"); break;
            }
            reply_number(data, runs);
            return RETURN_FORWARD;
        }

        LAMBDA(keeper) {
            memcpy(secret, data->payload.data, data->payload.size);
            reply_text(data, secret);
            return RETURN_FORWARD;
        }

        /* Replies with all of its own memory that lies before the request. */
        LAMBDA(snoop) {
            reply_append(data, (void *)(uintptr_t)(zero + 1), (uintptr_t)data - 1);
            reply_text(data, secret);
            return RETURN_FORWARD;
        }

        LAMBDA(filler) {
            memset(reply_extend(data, 1 << 20), 'x', 1 << 20);
            return RETURN_FORWARD;
        }

        LAMBDA(hoarder) { return large[zero]++; }

        LAMBDA(asker) {
            data->state += 1ull << 40;
            return data->payload.size ? data->payload.data[0] : ask(data, "store");
        }"#,
    ))
});

#[test]
fn each_fault_fails_only_its_own_request() {
    let limits = Limits { cycles: 1_000_000, ..Limits::default() };
    let mut lambda = PROGRAM.instantiate("unruly", limits).unwrap();
    let mut neighbour = start(&**PROGRAM, "unruly");
    let faults = [
        ("lc", Fault::CycleLimit),
        ("tdn", Fault::Trap),
        ("rwisep", Fault::OutOfBounds),
        ("ho", Fault::TooLarge),
        ("vauy", Fault::BadVerdict),
    ];
    let mut runs = 0;
    // Often enough to use up the stack, if a fault left its frame there.
    for _ in 0..10 {
        for (kinds, fault) in faults {
            for kind in kinds.chars() {
                assert_eq!(text(&mut *lambda, &kind.to_string()), Err(fault), "{kind}");
                runs += 1;
                assert_eq!(text(&mut *lambda, ""), Ok((2 * runs).to_string()), "after {kind}");
                assert_eq!(text(&mut *neighbour, ""), Ok(runs.to_string()));
            }
        }
    }
}

#[test]
fn cycles_are_counted_for_each_run() {
    let limits = Limits { cycles: 5_000, ..Limits::default() };
    let mut lambda = PROGRAM.instantiate("unruly", limits).unwrap();
    assert_eq!(lambda.run(&Request::new(b"l")).cycles, 5_000);
    for _ in 0..1000 {
        let outcome = lambda.run(&Request::new(b""));
        assert!(outcome.verdict.is_ok() && (10..1000).contains(&outcome.cycles), "{outcome:?}");
    }
    // Filling memory is one instruction, but costs by the byte.
    let mut filler = PROGRAM.instantiate("filler", limits).unwrap();
    assert_eq!(text(&mut *filler, ""), Err(Fault::CycleLimit));
}

#[test]
fn no_lambda_sees_another_s_memory() {
    let (mut keeper, mut snoop) = (start(&**PROGRAM, "keeper"), start(&**PROGRAM, "snoop"));
    assert_eq!(text(&mut *keeper, "password").unwrap(), "password");
    let (_, seen) = reply(&mut *snoop, Request::new(b"")).unwrap();
    assert!(seen.len() > 64 << 10 && !seen.windows(8).any(|it| it == b"password"));
    assert_eq!(text(&mut *keeper, "").unwrap(), "password");
    drop(keeper);
    assert_eq!(text(&mut *start(&**PROGRAM, "keeper"), "").unwrap(), "");
}

#[test]
fn the_memory_limit_covers_globals_requests_and_replies() {
    let limits = Limits { memory: 1 << 20, ..Limits::default() };
    let refusal = PROGRAM.instantiate("hoarder", limits).err();
    assert_eq!(refusal, Some(LoadError::Memory { needed: 18 << 16, limit: 1 << 20 }));

    let mut unruly = PROGRAM.instantiate("unruly", limits).unwrap();
    assert_eq!(text(&mut *unruly, &" ".repeat(1 << 20)), Err(Fault::TooLarge));
    assert_eq!(text(&mut *unruly, &" ".repeat(1 << 19)).unwrap(), "1");
    assert_eq!(
        text(&mut *PROGRAM.instantiate("filler", limits).unwrap(), ""),
        Err(Fault::TooLarge)
    );
    assert_eq!(text(&mut *start(&**PROGRAM, "filler"), "").unwrap().len(), 1 << 20);
}

#[test]
fn verdicts_and_state_come_through() {
    let mut asker = start(&**PROGRAM, "asker");
    assert_eq!(asker.run(&Request::new(&[1])).verdict, Ok(Verdict::Drop));
    assert_eq!(asker.run(&Request::new(&[2])).verdict, Ok(Verdict::ToHost));
    for (answer, state) in
        [(Some(Answer { state: 5, message: b"" }), (1 << 40) + 5), (None, 1 << 40)]
    {
        let verdict = asker.run(&Request { answer, ..Request::default() }).verdict;
        assert!(
            matches!(verdict, Ok(Verdict::Ask(ask)) if ask.state == state && ask.service == "store")
        );
    }
}

#[test]
fn a_lambda_that_cannot_start_is_named_or_explained() {
    let error = PROGRAM.instantiate("nobody", Limits::default()).err().unwrap().to_string();
    assert!(error.contains("\"nobody\"") && error.contains("unruly, keeper"), "{error}");
    let program = load(&compile(
        "__attribute__((constructor)) static void prepare(void) { __builtin_trap(); }
         LAMBDA(doomed) { return 0; }",
    ));
    let error = program.instantiate("doomed", Limits::default()).err().unwrap().to_string();
    assert!(error.contains("globals were set up") && error.contains("trapped"), "{error}");
}
