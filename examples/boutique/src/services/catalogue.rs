use serde::{Deserialize, Serialize};

use crate::mesh::{Fault, Question, Service};

/// Both are answered with a list of [`Product`].
#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    List,
    Get(#[serde(borrow)] Vec<&'a str>),
}

impl Question for Request<'_> {
    const SERVICE: Service = Service::Catalogue;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Product<Text> {
    pub id: Text,
    pub name: Text,
    pub description: Text,
    pub category: Text,
    pub cents: u64,
}

#[derive(Deserialize)]
pub struct Catalogue {
    pub products: Vec<Product<String>>,
}

impl Default for Catalogue {
    fn default() -> Self {
        toml::from_str(include_str!("../../catalogue.toml")).expect("the catalogue is well-formed")
    }
}

impl Catalogue {
    pub fn handle(&self, request: Request) -> Result<Vec<&Product<String>>, Fault> {
        let find = |id: &str| {
            let found = self.products.iter().find(|product| product.id.eq_ignore_ascii_case(id));
            found.ok_or_else(|| Fault::Refused(404, "There is no such product.".into()))
        };
        match request {
            Request::List => Ok(self.products.iter().collect()),
            Request::Get(ids) => ids.into_iter().map(find).collect(),
        }
    }
}
