use serde::{Deserialize, Serialize};

use crate::mesh::{Question, Service};

/// Answered with an [`Ad`], of this category if there is one.
#[derive(Serialize, Deserialize)]
pub struct Choose<'a> {
    pub category: &'a str,
}

impl Question for Choose<'_> {
    const SERVICE: Service = Service::Ad;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ad<'a> {
    pub product: &'a str,
    pub text: &'a str,
}

const ADS: [(&str, Ad); 5] = [
    ("kitchen", Ad { product: "GRINDER", text: "Fresh grounds make the better cup." }),
    ("kitchen", Ad { product: "MUG", text: "The last mug that you will need to buy." }),
    ("desk", Ad { product: "NOTEBOOK", text: "Write the result down before you forget it." }),
    ("outdoors", Ad { product: "COMPASS", text: "For when you go off the path." }),
    ("outdoors", Ad { product: "BLANKET", text: "Stay out after the sun has gone." }),
];

pub fn choose(Choose { category }: Choose) -> Ad<'static> {
    let fitting = ADS.iter().filter(|(theirs, _)| *theirs == category);
    let chosen = fitting.clone().nth(fastrand::usize(..fitting.count().max(1)));
    chosen.unwrap_or_else(|| &ADS[fastrand::usize(..ADS.len())]).1
}
