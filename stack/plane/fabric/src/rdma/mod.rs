//! The protocol of the `verbs` fabric, apart from the library that drives the NIC.
//!
//! 1. Peers prove the cluster key on a TCP connection, and exchange a [`Greeting`] on it.
//! 2. The dialler connects one queue pair for each lane through RDMA CM, each with a ticket.
//! 3. Each side says on the connection that it is ready to receive. From then on the connection
//!    is silent, and its end is the link's ([`SetupSocket`]).
//! 4. A message is a SEND of the header and the payload, with its number on the link as immediate
//!    data. A payload takes a lane of the tenant that it is for, whose receive queue has that
//!    tenant's buffers; a header alone takes the control lane. [`Inbox`] restores the order.

mod greeting;
mod inbox;
mod outbox;
mod setup_socket;

pub(crate) use greeting::{Greeting, Invitation, Lane, Window};
pub(crate) use inbox::{Inbox, check_message};
pub(crate) use outbox::{Activity, Outbox};
pub(crate) use setup_socket::SetupSocket;
