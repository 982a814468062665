//! What the shop does with each form that is posted to it.

use std::borrow::Cow;

use askama::Template;
use offpath_function::Error;

use super::pages::{Header, currencies};
use super::{CURRENCY_COOKIE, Page, Shopper, set_cookie};
use crate::money::Currency;
use crate::services::cart::{self, Item};
use crate::services::catalogue::{self, Shelf};
use crate::services::checkout::{Order, PlaceOrder};
use crate::services::payment::Card;
use crate::services::recommendation::{Suggest, Suggestion};
use crate::{Fault, Mesh, Payload};

const MAX_FIELD: usize = 256;

#[derive(Template)]
#[template(path = "order.html")]
struct OrderPage<'a> {
    header: Header,
    order: Order<'a>,
    email: &'a str,
    suggestions: Vec<Suggestion<'a>>,
}

fn field<'a>(form: &'a [u8], name: &str) -> Result<Cow<'a, str>, Fault> {
    match form_urlencoded::parse(form).find(|(key, _)| key == name) {
        Some((_, value)) if !value.trim().is_empty() && value.len() <= MAX_FIELD => Ok(value),
        _ => Err(Fault::bad_request(format!("The form needs {name}, of 1 to {MAX_FIELD} bytes."))),
    }
}

fn number(form: &[u8], name: &str) -> Result<u32, Fault> {
    let parsed = field(form, name)?.trim().parse();
    parsed.map_err(|_| Fault::bad_request(format!("The form's {name} must be a whole number.")))
}

pub(super) async fn add_to_cart<M: Mesh>(
    mesh: &M,
    shopper: Shopper<'_>,
    form: &[u8],
) -> Result<Page<M::Payload>, Fault> {
    let (id, quantity) = (field(form, "product_id")?, number(form, "quantity")?);
    let product = mesh.ask(&catalogue::Request::Get(vec![id.trim()])).await?;
    let shelf: Shelf = product.answer()?;
    let product = shelf.products().pop().ok_or(Error::Failed)?.id;
    let add = cart::Request::Add { session: shopper.session, product, quantity };
    mesh.ask(&add).await?.answer::<Vec<Item>>()?;
    Ok(Page::redirect(mesh, "/cart")?)
}

pub(super) async fn check_out<M: Mesh>(
    mesh: &M,
    shopper: Shopper<'_>,
    form: &[u8],
) -> Result<Page<M::Payload>, Fault> {
    let email = field(form, "email")?;
    if !email.contains('@') {
        return Err(Fault::bad_request("That is not an email address."));
    }
    let place = ["street_address", "zip_code", "city", "country"].map(|name| field(form, name));
    let address = place.into_iter().collect::<Result<Vec<_>, _>>()?.join(", ");
    let card = Card {
        number: &field(form, "credit_card_number")?,
        month: number(form, "credit_card_expiration_month")?,
        year: number(form, "credit_card_expiration_year")?,
    };
    let Shopper { session, currency } = shopper;
    let order =
        mesh.ask(&PlaceOrder { session, currency, email: &email, address: &address, card }).await?;
    let order: Order = order.answer()?;
    let seen = order.bill.lines.iter().map(|line| line.id).collect();
    // The shopper has paid, and must see the receipt even if its trimmings cannot be had.
    let suggestions = mesh.ask(&Suggest { seen }).await;
    let suggestions = suggestions.as_ref().ok().and_then(|it| it.answer().ok()).unwrap_or_default();
    let currencies = currencies(mesh).await.unwrap_or_default();
    let header = Header { currencies, ..Header::bare(shopper) };
    Ok(Page::render(mesh, 200, &OrderPage { header, order, email: &email, suggestions })?)
}

pub(super) async fn set_currency<M: Mesh>(
    mesh: &M,
    form: &[u8],
) -> Result<Page<M::Payload>, Fault> {
    let (wanted, known) =
        (Currency::parse(&field(form, "currency_code")?), currencies(mesh).await?);
    let currency = wanted.filter(|currency| known.contains(currency));
    let currency = currency.ok_or_else(|| Fault::bad_request("We do not take that currency."))?;
    let cookie = Some(set_cookie(CURRENCY_COOKIE, currency.code()));
    Ok(Page { cookie, ..Page::redirect(mesh, "/")? })
}
