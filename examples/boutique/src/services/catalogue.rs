use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::mesh::{Fault, Question, Service};

/// Both are answered with a [`Shelf`].
#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    List,
    Get(#[serde(borrow)] Vec<&'a str>),
}

impl Question for Request<'_> {
    const SERVICE: Service = Service::Catalogue;
}

#[derive(Clone, Copy, Deserialize)]
pub struct Product<Text> {
    pub id: Text,
    pub name: Text,
    pub description: Text,
    pub category: Text,
    pub cents: u64,
}

/// Products with all their text in one string, which the reader then checks for UTF-8 only once.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Shelf<'a> {
    #[serde(borrow)]
    text: Cow<'a, str>,
    /// The length of each of a product's four texts, and its price.
    rows: Vec<([u8; 4], u64)>,
}

impl Shelf<'_> {
    fn push(&mut self, product: &Product<String>) {
        let texts = [&product.id, &product.name, &product.description, &product.category];
        self.text.to_mut().extend(texts.map(String::as_str));
        let lengths = texts.map(|text| text.len().try_into().expect("texts are under 256 bytes"));
        self.rows.push((lengths, product.cents));
    }

    pub fn products(&self) -> Vec<Product<&str>> {
        let mut rest = &*self.text;
        let mut next = |length: u8| {
            let text;
            (text, rest) = rest.split_at_checked(length.into()).unwrap_or_default();
            text
        };
        let product = |(lengths, cents): &([u8; 4], u64)| {
            let [id, name, description, category] = lengths.map(&mut next);
            Product { id, name, description, category, cents: *cents }
        };
        self.rows.iter().map(product).collect()
    }
}

#[derive(Deserialize)]
pub struct Catalogue {
    pub products: Vec<Product<String>>,
    #[serde(skip)]
    everything: Shelf<'static>,
}

impl Default for Catalogue {
    fn default() -> Self {
        let parsed = toml::from_str(include_str!("../../catalogue.toml"));
        let mut catalogue: Self = parsed.expect("the catalogue is well-formed");
        catalogue.products.iter().for_each(|product| catalogue.everything.push(product));
        catalogue
    }
}

impl Catalogue {
    pub fn handle(&self, request: Request) -> Result<Cow<'_, Shelf<'static>>, Fault> {
        let Request::Get(ids) = request else { return Ok(Cow::Borrowed(&self.everything)) };
        let mut shelf = Shelf::default();
        for id in ids {
            let found = self.products.iter().find(|product| product.id.eq_ignore_ascii_case(id));
            shelf.push(
                found.ok_or_else(|| Fault::Refused(404, "There is no such product.".into()))?,
            );
        }
        Ok(Cow::Owned(shelf))
    }
}
