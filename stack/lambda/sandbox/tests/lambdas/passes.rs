//! Whichever passes run, lambdas answer the same.

use offpath_lambda_abi::{Answer, Http};
use offpath_lambda_compiler::Place;

use super::*;

/// Two lambdas that are alike but for `SEED`, with each kind of global that a pass treats
/// specially.
fn awkward() -> [Source; 2] {
    [("first", 3), ("second", 5)].map(|(name, seed)| Source {
        path: "tests/lambdas/awkward.c".into(),
        defines: vec![format!("NAME={name}"), format!("SEED={seed}")],
    })
}

/// What a seeded series of requests gets from each lambda.
fn transcript(built: &Built) -> Vec<String> {
    let program = load(built);
    let mut lambdas = Vec::from_iter(built.lambdas.iter().map(|it| start(&*program, &it.name)));
    let mut random = fastrand::Rng::with_seed(4);
    let words = ["", "1", "served", "sky blue", "STORED\r\n", "VALUE k 0 1\r\nv\r\nEND\r\n"];
    let packet = [&[0; 12][..], &[8, 0, 0x45], &[0; 8], &[17], &[7; 18]].concat();
    Vec::from_iter((0..3000).map(|_| {
        let noise = Vec::from_iter((0..random.u8(..40)).map(|_| random.u8(..)));
        let [payload, message] =
            [(); 2].map(|()| words.get(random.usize(..9)).map_or(&noise[..], |it| it.as_bytes()));
        let request = Request {
            payload,
            packet: if random.bool() { &packet } else { &[] },
            http: random.bool().then_some(Http { method: "GET", target: "/?2" }),
            answer: random.bool().then_some(Answer { state: 0, message }),
        };
        let lambda = random.usize(..built.lambdas.len());
        format!("{lambda}: {:?}", lambdas[lambda].run(&request).verdict.unwrap())
    }))
}

#[test]
fn every_choice_of_passes_gives_the_same_answers() {
    let sources = [&examples()[..], &awkward()].concat();
    let expected = transcript(&build(&sources, &[]).unwrap());
    for choice in 1..8 {
        let passes =
            Vec::from_iter((0..3).filter(|bit| choice >> bit & 1 == 1).map(|bit| Pass::ALL[bit]));
        let built = build(&sources, &passes).unwrap();
        assert!(
            built.steps.is_sorted_by(|a, b| a.instructions > b.instructions),
            "{:?}",
            built.steps
        );
        for (found, expected) in transcript(&built).iter().zip(&expected) {
            assert_eq!(found, expected, "with {passes:?}");
        }
    }
}

#[test]
fn globals_go_where_their_size_and_use_allow() {
    let built = build(&awkward()[..1], &Pass::ALL).unwrap();
    for (place, names) in [
        (Place::Immediate, "never_written"),
        (Place::Register, "count sum mean scale"),
        (Place::Near, "pointed_to passed punned halves twin_a twin_b pinned"),
        (Place::Far, "history banished"),
    ] {
        for name in names.split(' ') {
            let found = built.globals.iter().find(|global| global.name == name);
            assert_eq!(found.map(|global| global.place), Some(place), "{name}");
        }
    }
    // 3 * 7 from the constructor, and 1 for each pair of things that must differ.
    let (_, body) = reply(&mut *start(&*load(&built), "first"), Request::new(b"")).unwrap();
    assert!(body.starts_with(b"21 1 1 "), "{}", body.escape_ascii());
}

#[test]
fn the_match_stage_finds_each_of_many_lambdas() {
    let lambda = |n| format!("LAMBDA(number_{n}) {{ reply_number(data, {}); return 0; }}\n", n / 3);
    let program = load(&compile(&String::from_iter((0..37).map(lambda))));
    for n in 0..37 {
        assert_eq!(
            text(&mut *start(&*program, &format!("number_{n}")), ""),
            Ok((n / 3).to_string())
        );
    }
}
