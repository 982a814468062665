//! How services call one another, whatever carries the bytes.

use std::ops::Deref;

use askama::Template;
use offpath_function::{Buffer, Error};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Frontend,
    Ad,
    Cart,
    Catalogue,
    Checkout,
    Currency,
    Email,
    Payment,
    Recommendation,
    Shipping,
}

impl Service {
    /// In the order of the variants.
    pub const ALL: [(Self, &str); 10] = [
        (Self::Frontend, "frontend"),
        (Self::Ad, "ad"),
        (Self::Cart, "cart"),
        (Self::Catalogue, "catalogue"),
        (Self::Checkout, "checkout"),
        (Self::Currency, "currency"),
        (Self::Email, "email"),
        (Self::Payment, "payment"),
        (Self::Recommendation, "recommendation"),
        (Self::Shipping, "shipping"),
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(_, known)| *known == name).map(|(service, _)| *service)
    }
}

/// Why a service did not do what it was asked.
#[derive(Debug, PartialEq)]
pub enum Fault {
    /// The shopper's mistake, with the HTTP status for it.
    Refused(u16, String),
    Mesh(Error),
}

impl Fault {
    pub fn bad_request(reason: impl Into<String>) -> Self {
        Self::Refused(400, reason.into())
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Mesh(error)
    }
}

pub trait Payload: Deref<Target = [u8]> + Sized {
    /// Appends a page.
    fn render(self, template: &impl Template) -> Result<Self, Error>;

    /// Replaces the contents.
    fn encode(self, message: &impl Serialize) -> Result<Self, Error>;

    fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        postcard::from_bytes(self).map_err(|_| Error::Failed)
    }

    /// Decodes a reply, which holds a value or a refusal.
    fn answer<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Fault> {
        let answer: Result<T, (u16, String)> = self.decode()?;
        answer.map_err(|(status, reason)| Fault::Refused(status, reason))
    }
}

impl Payload for Buffer {
    fn render(mut self, template: &impl Template) -> Result<Self, Error> {
        template.render_into(&mut self).map(|()| self).map_err(|_| Error::TooLarge)
    }

    fn encode(mut self, message: &impl Serialize) -> Result<Self, Error> {
        self.set_len(self.capacity())?;
        let len = postcard::to_slice(message, &mut self).map_err(|_| Error::TooLarge)?.len();
        self.set_len(len).map(|()| self)
    }
}

impl Payload for Vec<u8> {
    fn render(self, template: &impl Template) -> Result<Self, Error> {
        const USUAL_PAGE: usize = 8 << 10;
        let mut page = String::from_utf8(self).map_err(|_| Error::Failed)?;
        page.reserve(USUAL_PAGE);
        template.render_into(&mut page).map(|()| page.into()).map_err(|_| Error::Failed)
    }

    fn encode(mut self, message: &impl Serialize) -> Result<Self, Error> {
        self.clear();
        postcard::to_extend(message, self).map_err(|_| Error::TooLarge)
    }
}

pub trait Mesh {
    type Payload: Payload;

    fn alloc(&self) -> Result<Self::Payload, Error>;

    fn call(
        &self,
        service: Service,
        request: Self::Payload,
    ) -> impl Future<Output = Result<Self::Payload, Error>>;

    fn ask<Q: Question>(&self, question: &Q) -> impl Future<Output = Result<Self::Payload, Error>> {
        async { self.call(Q::SERVICE, self.alloc()?.encode(question)?).await }
    }

    /// Encodes the reply that [`Payload::answer`] reads.
    fn reply(&self, answer: Result<impl Serialize, Fault>) -> Result<Self::Payload, Error> {
        let answer = match answer {
            Ok(value) => Ok(value),
            Err(Fault::Refused(status, reason)) => Err((status, reason)),
            Err(Fault::Mesh(error)) => return Err(error),
        };
        self.alloc()?.encode(&answer)
    }
}

/// A request, and the service that takes it.
pub trait Question: Serialize {
    const SERVICE: Service;
}
