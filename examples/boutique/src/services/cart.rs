use std::cell::RefCell;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::mesh::{Fault, Question, Service};

const MAX_QUANTITY: u32 = 999;
/// Carts live in two generations of this size. One that is not changed for two is forgotten.
const GENERATION: usize = 50_000;

/// Each is answered with the cart's items as they then are.
#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    Get { session: &'a str },
    Add { session: &'a str, product: &'a str, quantity: u32 },
    Empty { session: &'a str },
}

impl Question for Request<'_> {
    const SERVICE: Service = Service::Cart;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Item {
    pub product: String,
    pub quantity: u32,
}

pub fn count(items: &[Item]) -> u32 {
    items.iter().map(|item| item.quantity).sum()
}

pub fn products(items: &[Item]) -> Vec<&str> {
    items.iter().map(|item| item.product.as_str()).collect()
}

#[derive(Default)]
pub struct Carts(RefCell<[HashMap<String, Vec<Item>>; 2]>);

impl Carts {
    pub fn handle(&self, request: Request) -> Result<Vec<Item>, Fault> {
        let [young, old] = &mut *self.0.borrow_mut();
        let (Request::Get { session } | Request::Add { session, .. } | Request::Empty { session }) =
            request;
        let mut items =
            young.get(session).or_else(|| old.get(session)).cloned().unwrap_or_default();
        match request {
            Request::Get { .. } => return Ok(items),
            Request::Add { product, quantity, .. } => add(&mut items, product, quantity)?,
            Request::Empty { .. } => items.clear(),
        }
        if young.len() == GENERATION {
            *old = std::mem::take(young);
        }
        young.insert(session.into(), items.clone());
        Ok(items)
    }
}

fn add(items: &mut Vec<Item>, product: &str, quantity: u32) -> Result<(), Fault> {
    let index = items.iter().position(|item| item.product == product).unwrap_or_else(|| {
        items.push(Item { product: product.into(), quantity: 0 });
        items.len() - 1
    });
    if quantity == 0 || quantity > MAX_QUANTITY - items[index].quantity {
        return Err(Fault::bad_request(format!("A cart holds 1 to {MAX_QUANTITY} of a product.")));
    }
    items[index].quantity += quantity;
    Ok(())
}
