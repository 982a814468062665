use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::checkout::Order;
use crate::mesh::{Fault, Question, Service};

const KEPT: usize = 100;

/// Answered with nothing.
#[derive(Serialize, Deserialize)]
pub struct Confirm<'a> {
    pub to: &'a str,
    pub order: Order<'a>,
}

impl Question for Confirm<'_> {
    const SERVICE: Service = Service::Email;
}

/// The latest letters. They are written but never posted.
#[derive(Default)]
pub struct Outbox(RefCell<VecDeque<String>>);

impl Outbox {
    pub fn confirm(&self, Confirm { to, order }: Confirm) -> Result<(), Fault> {
        let mut letter = format!("To: {}\nSubject: Order {:016X}\n\n", to.escape_debug(), order.id);
        for line in &order.bill.lines {
            let _ = writeln!(letter, "{} x {}: {}", line.quantity, line.name, line.cost);
        }
        let _ = writeln!(letter, "Total {}. Track it as {}.", order.bill.total, order.tracking);
        let mut letters = self.0.borrow_mut();
        letters.push_front(letter);
        letters.truncate(KEPT);
        Ok(())
    }
}
