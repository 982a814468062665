use offpath_function::Error;
use serde::{Deserialize, Serialize};

use crate::mesh::{Mesh, Question, Service};

const FIRST_ITEM_CENTS: u64 = 650;
const FURTHER_ITEM_CENTS: u64 = 75;

#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    /// Answered with US cents.
    Quote { items: u32 },
    /// Answered with a tracking number.
    Ship { address: &'a str },
}

impl Question for Request<'_> {
    const SERVICE: Service = Service::Shipping;
}

pub fn handle<M: Mesh>(mesh: &M, request: Request) -> Result<M::Payload, Error> {
    match request {
        Request::Quote { items } => {
            let cost = |further| FIRST_ITEM_CENTS + FURTHER_ITEM_CENTS * u64::from(further);
            mesh.reply(Ok(items.checked_sub(1).map_or(0, cost)))
        }
        Request::Ship { address } => {
            let depot = address.bytes().fold(0u8, u8::wrapping_add);
            mesh.reply(Ok(format!("OP-{depot:02X}-{:010}", fastrand::u32(..))))
        }
    }
}
