use serde::{Deserialize, Serialize};

use super::catalogue::Catalogue;
use crate::mesh::{Question, Service};

const SUGGESTIONS: usize = 4;

/// Answered with a list of [`Suggestion`].
#[derive(Serialize, Deserialize)]
pub struct Suggest<'a> {
    #[serde(borrow)]
    pub seen: Vec<&'a str>,
}

impl Question for Suggest<'_> {
    const SERVICE: Service = Service::Recommendation;
}

#[derive(Serialize, Deserialize)]
pub struct Suggestion<'a> {
    pub id: &'a str,
    pub name: &'a str,
}

/// Products that have not been seen: first those of the same categories, the rest by chance.
pub fn suggest<'a>(catalogue: &'a Catalogue, Suggest { seen }: Suggest) -> Vec<Suggestion<'a>> {
    let (seen, mut unseen): (Vec<_>, Vec<_>) =
        catalogue.products.iter().partition(|product| seen.contains(&product.id.as_str()));
    fastrand::shuffle(&mut unseen);
    unseen.sort_by_key(|product| seen.iter().all(|other| other.category != product.category));
    unseen.iter().take(SUGGESTIONS).map(|it| Suggestion { id: &it.id, name: &it.name }).collect()
}
