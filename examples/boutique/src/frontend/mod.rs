//! The frontend: turns a visit into calls and the answers into a page.

mod escape;
mod forms;
mod pages;

use askama::Template;
pub use escape::Html;
use offpath_function::Error;

use crate::money::Currency;
use crate::{Fault, Mesh, Payload};

const SESSION_COOKIE: &str = "shop_session-id";
const CURRENCY_COOKIE: &str = "shop_currency";
const MAX_SESSION: usize = 64;

/// The parts of an HTTP request that the shop reads.
#[derive(Clone, Copy)]
pub struct Visit<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub cookies: &'a str,
    pub body: &'a [u8],
}

pub struct Page<P> {
    pub status: u16,
    pub body: P,
    location: Option<&'static str>,
    cookie: Option<String>,
}

impl<P: Payload> Page<P> {
    fn render(
        mesh: &impl Mesh<Payload = P>,
        status: u16,
        template: &impl Template,
    ) -> Result<Self, Error> {
        Ok(Self { status, body: mesh.alloc()?.render(template)?, location: None, cookie: None })
    }

    fn redirect(mesh: &impl Mesh<Payload = P>, location: &'static str) -> Result<Self, Error> {
        Ok(Self { status: 303, body: mesh.alloc()?, location: Some(location), cookie: None })
    }

    /// The body, and the headers that go with it.
    pub fn finish<T>(self, build: impl FnOnce(P, u16, &[(&str, &str)]) -> T) -> T {
        let mut headers = Vec::with_capacity(3);
        headers.push(("Content-Type", "text/html; charset=utf-8"));
        headers.extend(self.location.map(|location| ("Location", location)));
        headers.extend(self.cookie.as_deref().map(|cookie| ("Set-Cookie", cookie)));
        build(self.body, self.status, &headers)
    }
}

/// Who is visiting, according to their cookies.
#[derive(Clone, Copy)]
struct Shopper<'a> {
    session: &'a str,
    currency: Currency,
}

fn cookie<'a>(cookies: &'a str, name: &str) -> Option<&'a str> {
    cookies.split(';').find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

fn set_cookie(name: &str, value: &str) -> String {
    [name, "=", value, "; Path=/; HttpOnly; SameSite=Lax"].concat()
}

pub async fn handle<M: Mesh>(mesh: &M, visit: Visit<'_>) -> Result<Page<M::Payload>, Error> {
    let known =
        cookie(visit.cookies, SESSION_COOKIE).filter(|id| (1..=MAX_SESSION).contains(&id.len()));
    // Guessable by a determined visitor, which a real shop could not allow.
    let fresh = known.is_none().then(|| format!("{:032x}", fastrand::u128(..)));
    let currency = cookie(visit.cookies, CURRENCY_COOKIE).and_then(Currency::parse);
    let shopper = Shopper {
        session: known.or(fresh.as_deref()).unwrap_or_default(),
        currency: currency.unwrap_or(Currency::USD),
    };
    let page = match (visit.method, visit.path, visit.path.strip_prefix("/product/")) {
        ("GET", "/", _) => pages::home(mesh, shopper).await,
        ("GET", "/cart", _) => pages::view_cart(mesh, shopper).await,
        ("GET", _, Some(id)) => pages::product(mesh, shopper, id).await,
        ("POST", "/cart", _) => forms::add_to_cart(mesh, shopper, visit.body).await,
        ("POST", "/cart/checkout", _) => forms::check_out(mesh, shopper, visit.body).await,
        ("POST", "/setCurrency", _) => forms::set_currency(mesh, visit.body).await,
        _ => Err(Fault::Refused(404, "There is no such page.".into())),
    };
    let mut page = match page {
        Ok(page) => page,
        Err(Fault::Refused(status, reason)) => Page::render(
            mesh,
            status,
            &pages::Sorry { header: pages::Header::bare(shopper), reason },
        )?,
        Err(Fault::Mesh(error)) => return Err(error),
    };
    page.cookie = page.cookie.or_else(|| fresh.map(|id| set_cookie(SESSION_COOKIE, &id)));
    Ok(page)
}
