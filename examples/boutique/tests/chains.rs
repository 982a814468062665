//! The calls that each page makes, on every request, with all services in one process.

use std::cell::RefCell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use offpath_boutique::frontend::{self, Visit};
use offpath_boutique::services::Backends;
use offpath_boutique::{Mesh, Service};
use offpath_function::Error;

#[derive(Default)]
struct Recorder {
    backends: Backends,
    calls: RefCell<Vec<&'static str>>,
}

impl Mesh for Recorder {
    type Payload = Vec<u8>;

    fn alloc(&self) -> Result<Vec<u8>, Error> {
        Ok(Vec::new())
    }

    async fn call(&self, service: Service, request: Vec<u8>) -> Result<Vec<u8>, Error> {
        self.calls.borrow_mut().push(Service::ALL[service as usize].1);
        Box::pin(self.backends.handle(service, self, request)).await
    }
}

#[test]
fn each_page_makes_the_calls_of_its_chain_in_order() {
    let order = "email=a@b&street_address=s&zip_code=z&city=c&country=c\
                 &credit_card_number=4242424242424242\
                 &credit_card_expiration_month=1&credit_card_expiration_year=2099";
    let view_cart = "currency cart recommendation shipping currency catalogue currency";
    let check_out = "checkout cart catalogue currency shipping currency payment shipping cart email \
                     recommendation currency";
    let visits = [
        ("GET", "/", "", "currency catalogue cart currency ad"),
        ("GET", "/product/PEN", "", "catalogue currency cart currency recommendation cart ad"),
        ("GET", "/cart", "", view_cart),
        ("POST", "/cart", "product_id=PEN&quantity=1", "catalogue cart"),
        ("GET", "/cart", "", view_cart),
        ("POST", "/cart/checkout", order, check_out),
    ];
    let shop = Recorder::default();
    for (method, path, body, chain) in visits.repeat(2) {
        let visit = Visit { method, path, cookies: "shop_session-id=1", body: body.as_bytes() };
        let page =
            pin!(frontend::handle(&shop, visit)).poll(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(page, Poll::Ready(Ok(page)) if page.status < 400), "{method} {path}");
        assert_eq!(shop.calls.take().join(" "), chain);
    }
}
