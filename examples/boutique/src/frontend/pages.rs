//! The pages, each with the calls of its chain in NADINO §4.3, one after another.

use askama::Template;
use offpath_function::Error;

use super::{Page, Shopper};
use crate::money::{Currency, Money};
use crate::services::ad::{self, Ad};
use crate::services::cart::{self, Item};
use crate::services::catalogue::{self, Product, Shelf};
use crate::services::checkout::{Bill, postage, prices};
use crate::services::currency;
use crate::services::recommendation::{Suggest, Suggestion};
use crate::{Fault, Mesh, Payload};

/// The bar at the top of every page.
pub(super) struct Header {
    pub currencies: Vec<Currency>,
    pub currency: Currency,
    pub in_cart: u32,
}

impl Header {
    pub fn bare(shopper: Shopper) -> Self {
        Self { currencies: Vec::new(), currency: shopper.currency, in_cart: 0 }
    }
}

#[derive(Template)]
#[template(path = "sorry.html")]
pub(super) struct Sorry {
    pub header: Header,
    pub reason: String,
}

#[derive(Template)]
#[template(path = "home.html")]
struct Home<'a> {
    header: Header,
    products: Vec<Product<&'a str>>,
    prices: Vec<Money>,
    ad: Ad<'a>,
}

#[derive(Template)]
#[template(path = "product.html")]
struct ProductPage<'a> {
    header: Header,
    product: Product<&'a str>,
    price: Money,
    already: u32,
    suggestions: Vec<Suggestion<'a>>,
    ad: Ad<'a>,
}

#[derive(Template)]
#[template(path = "cart.html")]
struct CartPage<'a> {
    header: Header,
    bill: Bill<'a>,
    suggestions: Vec<Suggestion<'a>>,
}

pub(super) async fn currencies(mesh: &impl Mesh) -> Result<Vec<Currency>, Fault> {
    mesh.ask(&currency::Request::List).await?.answer()
}

async fn items(mesh: &impl Mesh, shopper: Shopper<'_>) -> Result<Vec<Item>, Fault> {
    mesh.ask(&cart::Request::Get { session: shopper.session }).await?.answer()
}

pub(super) async fn home<M: Mesh>(
    mesh: &M,
    shopper: Shopper<'_>,
) -> Result<Page<M::Payload>, Fault> {
    let currencies = currencies(mesh).await?;
    let products = mesh.ask(&catalogue::Request::List).await?;
    let shelf: Shelf = products.answer()?;
    let products = shelf.products();
    let in_cart = cart::count(&items(mesh, shopper).await?);
    let prices = prices(mesh, &products, shopper.currency).await?;
    let ad = mesh.ask(&ad::Choose { category: "" }).await?;
    let header = Header { currencies, currency: shopper.currency, in_cart };
    Ok(Page::render(mesh, 200, &Home { header, products, prices, ad: ad.answer()? })?)
}

pub(super) async fn product<M: Mesh>(
    mesh: &M,
    shopper: Shopper<'_>,
    id: &str,
) -> Result<Page<M::Payload>, Fault> {
    let product = mesh.ask(&catalogue::Request::Get(vec![id])).await?;
    let shelf: Shelf = product.answer()?;
    let product = shelf.products().pop().ok_or(Error::Failed)?;
    let currencies = currencies(mesh).await?;
    let this_one = items(mesh, shopper).await?.into_iter().find(|item| item.product == product.id);
    let price = prices(mesh, &[product], shopper.currency).await?.pop().ok_or(Error::Failed)?;
    let suggestions = mesh.ask(&Suggest { seen: vec![product.id] }).await?;
    let in_cart = cart::count(&items(mesh, shopper).await?);
    let ad = mesh.ask(&ad::Choose { category: product.category }).await?;
    let page = ProductPage {
        header: Header { currencies, currency: shopper.currency, in_cart },
        product,
        price,
        already: this_one.map_or(0, |item| item.quantity),
        suggestions: suggestions.answer()?,
        ad: ad.answer()?,
    };
    Ok(Page::render(mesh, 200, &page)?)
}

pub(super) async fn view_cart<M: Mesh>(
    mesh: &M,
    shopper: Shopper<'_>,
) -> Result<Page<M::Payload>, Fault> {
    let currencies = currencies(mesh).await?;
    let items = items(mesh, shopper).await?;
    let suggestions = mesh.ask(&Suggest { seen: cart::products(&items) }).await?;
    let shipping = postage(mesh, &items, shopper.currency).await?;
    let products = mesh.ask(&catalogue::Request::Get(cart::products(&items))).await?;
    let shelf: Shelf = products.answer()?;
    let products = shelf.products();
    let prices = prices(mesh, &products, shopper.currency).await?;
    let page = CartPage {
        header: Header { currencies, currency: shopper.currency, in_cart: cart::count(&items) },
        bill: Bill::new(&items, &products, &prices, shipping),
        suggestions: suggestions.answer()?,
    };
    Ok(Page::render(mesh, 200, &page)?)
}
