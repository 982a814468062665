use offpath_function::Error;
use serde::{Deserialize, Serialize};

use crate::mesh::{Fault, Mesh, Question, Service};
use crate::money::Currency;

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
    /// From US cents. Answered with a list of amounts in the currency's minor unit.
    Convert(Vec<u64>, Currency),
}

impl Question for Request {
    const SERVICE: Service = Service::Currency;
}

pub fn handle<M: Mesh>(mesh: &M, request: Request) -> Result<M::Payload, Error> {
    match request {
        Request::List => mesh.reply(Ok(RATES.map(|(currency, _)| currency).as_slice())),
        Request::Convert(cents, currency) => mesh.reply(convert(cents, currency)),
    }
}

/// Rounds halves up.
fn convert(mut amounts: Vec<u64>, currency: Currency) -> Result<Vec<u64>, Fault> {
    const CENTS_IN_MILLIONTHS: u64 = 100_000_000;
    let found = RATES.iter().find(|(known, _)| *known == currency);
    let (_, rate) = found.ok_or_else(|| Fault::bad_request("We do not take that currency."))?;
    for amount in &mut amounts {
        *amount =
            (*amount * rate * currency.scale() + CENTS_IN_MILLIONTHS / 2) / CENTS_IN_MILLIONTHS;
    }
    Ok(amounts)
}
