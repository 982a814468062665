use offpath_function::Error;
use serde::{Deserialize, Serialize};

use crate::mesh::{Fault, Mesh, Question, Service};
use crate::money::{Currency, Money};

/// Millionths of a unit to the dollar. They are made up, and fixed so that totals can be checked.
const RATES: [(Currency, u64); 6] = [
    (Currency::USD, 1_000_000),
    (Currency(*b"EUR"), 920_000),
    (Currency(*b"GBP"), 790_000),
    (Currency(*b"JPY"), 150_000_000),
    (Currency(*b"CAD"), 1_360_000),
    (Currency(*b"CHF"), 880_000),
];

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with a list of [`Currency`].
    List,
    /// Answered with a list of [`Money`].
    Convert(Vec<Money>, Currency),
}

impl Question for Request {
    const SERVICE: Service = Service::Currency;
}

pub fn handle<M: Mesh>(mesh: &M, request: Request) -> Result<M::Payload, Error> {
    match request {
        Request::List => mesh.reply(Ok(RATES.map(|(currency, _)| currency).as_slice())),
        Request::Convert(amounts, to) => {
            mesh.reply(amounts.into_iter().map(|it| convert(it, to)).collect::<Result<Vec<_>, _>>())
        }
    }
}

/// Millionths of a minor unit to the dollar.
fn rate(currency: Currency) -> Result<u128, Fault> {
    let found = RATES.iter().find(|(known, _)| *known == currency);
    let (_, rate) = found.ok_or_else(|| Fault::bad_request("We do not take that currency."))?;
    Ok((rate * currency.scale()).into())
}

/// Rounds halves up.
fn convert(amount: Money, currency: Currency) -> Result<Money, Fault> {
    let (from, to) = (rate(amount.currency)?, rate(currency)?);
    Ok(Money { currency, minor: ((u128::from(amount.minor) * to + from / 2) / from) as u64 })
}
