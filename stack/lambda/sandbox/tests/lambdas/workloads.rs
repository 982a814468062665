//! The paper's three workloads.

use std::sync::LazyLock;

use offpath_lambda_abi::{Answer, Ask, Http, MAX_MESSAGE, Reply};

use super::*;

static PROGRAM: LazyLock<Box<dyn Program>> =
    LazyLock::new(|| load(&build(&examples(), &Pass::ALL).unwrap()));

fn answered<'a>(payload: &'a [u8], message: &'a [u8]) -> Request<'a> {
    Request { answer: Some(Answer { state: 0, message }), ..Request::new(payload) }
}

fn asks(message: &[u8]) -> Result<Verdict<'_>, Fault> {
    Ok(Verdict::Ask(Ask { service: "memcached", message, state: 0 }))
}

#[test]
fn the_web_server_serves_pages_and_each_instance_counts_its_own() {
    let (mut web, mut twin) = (start(&**PROGRAM, "web_server"), start(&**PROGRAM, "web_server"));
    let body = b"Hello from page 0 of lambda 0000.\n";
    let page = Reply { status: 200, content_type: "text/plain", body };
    assert_eq!(web.run(&Request::new(b"")).verdict, Ok(Verdict::Reply(page)));
    let http = Some(Http { method: "GET", target: "/page?2" });
    let (_, body) = reply(&mut *web, Request { http, ..Request::new(b"1") }).unwrap();
    assert_eq!(body, b"Hello from page 2 of lambda 0000.\n");
    assert_eq!(reply(&mut *web, Request::new(b"3")), Ok((404, b"no such page\n".into())));
    assert_eq!(text(&mut *web, "served").unwrap(), "2\n");
    assert_eq!(text(&mut *twin, "served").unwrap(), "0\n");
}

#[test]
fn the_clients_speak_memcached() {
    let (mut get, mut set) = (start(&**PROGRAM, "kv_get"), start(&**PROGRAM, "kv_set"));
    assert_eq!(set.run(&Request::new(b"sky a b")).verdict, asks(b"set sky 0 0 3\r\na b\r\n"));
    assert_eq!(
        reply(&mut *set, answered(b"sky a b", b"STORED\r\n")),
        Ok((200, b"stored\n".into()))
    );
    assert_eq!(reply(&mut *set, answered(b"sky a b", b"ERROR\r\n")).unwrap().0, 502);

    assert_eq!(get.run(&Request::new(b"sky")).verdict, asks(b"get sky\r\n"));
    let found = answered(b"sky", b"VALUE sky 0 5\r\nEND\r\n\r\nEND\r\n");
    assert_eq!(reply(&mut *get, found), Ok((200, b"END\r\n".into())));
    assert_eq!(reply(&mut *get, answered(b"sky", b"END\r\n")).unwrap().0, 404);
    assert_eq!(reply(&mut *get, answered(b"sky", b"")).unwrap().0, 502);
    for key in [&b""[..], b"a\r\nflush_all", b"a b", &[b'k'; 251]] {
        assert_eq!(reply(&mut *get, Request::new(key)).unwrap().0, 400);
    }
}

#[test]
fn images_of_every_size_turn_grey() {
    let mut grey = start(&**PROGRAM, "to_grey");
    let mut random = fastrand::Rng::with_seed(1);
    for pixels in (0..70).chain([16_384, MAX_MESSAGE / 4]) {
        let image = Vec::from_iter((0..pixels * 4).map(|_| random.u8(..)));
        let weigh = |[r, g, b, _]: [u32; 4]| ((77 * r + 150 * g + 29 * b + 128) >> 8) as u8;
        let expected = image.as_chunks().0.iter().map(|it| weigh(it.map(u32::from))).collect();
        assert!(reply(&mut *grey, Request::new(&image)) == Ok((200, expected)), "{pixels} pixels");
    }
    assert_eq!(reply(&mut *grey, Request::new(&[0; 5])).unwrap().0, 400);
    assert_eq!(reply(&mut *grey, Request::new(&vec![0; MAX_MESSAGE + 4])), Err(Fault::TooLarge));
}

#[test]
fn the_library_agrees_with_rust() {
    let program = load(&compile(
        r#"
        LAMBDA(product) {
            const __uint128_t *factors = (const void *)data->payload.data;
            const __uint128_t product = factors[0] * factors[1];
            reply_append(data, &product, sizeof product);
            reply_number(data, product);
            return RETURN_FORWARD;
        }
        static char sign(int order) { return order < 0 ? '<' : order ? '>' : '='; }
        LAMBDA(compare) {
            const char *one = (const char *)data->payload.data, *other = one + strlen(one) + 1;
            char signs[] = {sign(strcmp(one, other)), sign(strncmp(one, other, 2))};
            reply_append(data, signs, sizeof signs);
            return RETURN_FORWARD;
        }"#,
    ));
    let (mut product, mut compare) = (start(&*program, "product"), start(&*program, "compare"));
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..500 {
        let factors = [(); 2].map(|()| random.u128(..) >> random.u32(..128));
        let result = factors[0].wrapping_mul(factors[1]);
        let expected = [&result.to_le_bytes(), (result as u64).to_string().as_bytes()].concat();
        let payload = factors.map(u128::to_le_bytes).concat();
        assert_eq!(reply(&mut *product, Request::new(&payload)), Ok((200, expected)));

        let [a, b] = [(); 2].map(|()| {
            String::from_iter((0..random.u8(..4)).map(|_| ['a', 'é'][random.usize(..2)]))
        });
        let sign = |most: usize| {
            ['<', '=', '>'][(a.bytes().take(most).cmp(b.bytes().take(most)) as i8 + 1) as usize]
        };
        assert_eq!(
            text(&mut *compare, &format!("{a}\0{b}\0")),
            Ok(format!("{}{}", sign(9), sign(2)))
        );
    }
}
