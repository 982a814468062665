use offpath_function::Error;
use serde::{Deserialize, Serialize};

use super::cart::{self, Item};
use super::catalogue::{self, Product, Shelf};
use super::payment::{Card, Charge};
use super::{currency, email, shipping};
use crate::mesh::{Fault, Mesh, Payload, Question, Service};
use crate::money::{Currency, Money};

/// Answered with an [`Order`].
#[derive(Serialize, Deserialize)]
pub struct PlaceOrder<'a> {
    pub session: &'a str,
    pub currency: Currency,
    pub email: &'a str,
    pub address: &'a str,
    pub card: Card<'a>,
}

impl Question for PlaceOrder<'_> {
    const SERVICE: Service = Service::Checkout;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Line<'a> {
    pub id: &'a str,
    pub name: &'a str,
    pub quantity: u32,
    pub cost: Money,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Bill<'a> {
    #[serde(borrow)]
    pub lines: Vec<Line<'a>>,
    pub shipping: Money,
    pub total: Money,
}

impl<'a> Bill<'a> {
    /// `products` and their unit `prices` are in the order of `items`.
    pub fn new(
        items: &[Item],
        products: &[Product<&'a str>],
        prices: &[Money],
        shipping: Money,
    ) -> Self {
        let line = |((item, product), price): ((&Item, &Product<&'a str>), &Money)| Line {
            id: product.id,
            name: product.name,
            quantity: item.quantity,
            cost: price.times(item.quantity),
        };
        let lines: Vec<_> = items.iter().zip(products).zip(prices).map(line).collect();
        Self {
            total: lines.iter().map(|line| line.cost).fold(shipping, Money::plus),
            lines,
            shipping,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Order<'a> {
    pub id: u64,
    pub tracking: &'a str,
    pub bill: Bill<'a>,
}

async fn convert(
    mesh: &impl Mesh,
    cents: Vec<u64>,
    currency: Currency,
) -> Result<Vec<Money>, Fault> {
    let amounts: Vec<u64> =
        mesh.ask(&currency::Request::Convert(cents, currency)).await?.answer()?;
    Ok(amounts.into_iter().map(|minor| Money { currency, minor }).collect())
}

/// The products' prices in `currency`.
pub async fn prices(
    mesh: &impl Mesh,
    products: &[Product<&str>],
    currency: Currency,
) -> Result<Vec<Money>, Fault> {
    convert(mesh, products.iter().map(|product| product.cents).collect(), currency).await
}

/// What shipping `items` costs in `currency`.
pub async fn postage(mesh: &impl Mesh, items: &[Item], currency: Currency) -> Result<Money, Fault> {
    let cents =
        mesh.ask(&shipping::Request::Quote { items: cart::count(items) }).await?.answer()?;
    Ok(convert(mesh, vec![cents], currency).await?.pop().ok_or(Error::Failed)?)
}

pub async fn place_order<M: Mesh>(mesh: &M, request: PlaceOrder<'_>) -> Result<M::Payload, Error> {
    try_order(mesh, request).await.or_else(|fault| mesh.reply(Err::<(), _>(fault)))
}

async fn try_order<M: Mesh>(mesh: &M, request: PlaceOrder<'_>) -> Result<M::Payload, Fault> {
    let PlaceOrder { session, currency, email, address, card } = request;
    let items: Vec<Item> = mesh.ask(&cart::Request::Get { session }).await?.answer()?;
    if items.is_empty() {
        return Err(Fault::bad_request("Your cart is empty."));
    }
    let products = mesh.ask(&catalogue::Request::Get(cart::products(&items))).await?;
    let shelf: Shelf = products.answer()?;
    let products = shelf.products();
    let prices = prices(mesh, &products, currency).await?;
    let bill = Bill::new(&items, &products, &prices, postage(mesh, &items, currency).await?);

    let id = mesh.ask(&Charge { card, amount: bill.total }).await?.answer()?;
    let tracking = mesh.ask(&shipping::Request::Ship { address }).await?;
    mesh.ask(&cart::Request::Empty { session }).await?;
    let order = Order { id, tracking: tracking.answer()?, bill };
    // The order stands even if its confirmation is lost.
    let _ = mesh.ask(&email::Confirm { to: email, order: order.clone() }).await;
    Ok(mesh.reply(Ok(order))?)
}
