//! The nine services behind the frontend. Each module has its requests and its logic.

pub mod ad;
pub mod cart;
pub mod catalogue;
pub mod checkout;
pub mod currency;
pub mod email;
pub mod payment;
pub mod recommendation;
pub mod shipping;

use offpath_function::Error;

use crate::{Mesh, Payload, Service};

/// The services' state. Each process uses only its own service's part.
#[derive(Default)]
pub struct Backends {
    carts: cart::Carts,
    catalogue: catalogue::Catalogue,
    outbox: email::Outbox,
}

impl Backends {
    pub async fn handle<M: Mesh>(
        &self,
        service: Service,
        mesh: &M,
        request: M::Payload,
    ) -> Result<M::Payload, Error> {
        match service {
            Service::Ad => mesh.reply(Ok(ad::choose(request.decode()?))),
            Service::Cart => mesh.reply(self.carts.handle(request.decode()?)),
            Service::Catalogue => mesh.reply(self.catalogue.handle(request.decode()?)),
            Service::Checkout => checkout::place_order(mesh, request.decode()?).await,
            Service::Currency => currency::handle(mesh, request.decode()?),
            Service::Email => mesh.reply(self.outbox.confirm(request.decode()?)),
            Service::Payment => mesh.reply(payment::charge(request.decode()?)),
            Service::Recommendation => {
                mesh.reply(Ok(recommendation::suggest(&self.catalogue, request.decode()?)))
            }
            Service::Shipping => shipping::handle(mesh, request.decode()?),
            Service::Frontend => Err(Error::Failed),
        }
    }
}
