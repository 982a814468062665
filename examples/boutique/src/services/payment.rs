use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::mesh::{Fault, Question, Service};
use crate::money::Money;

const SECONDS_IN_MEAN_MONTH: u64 = 2_629_746;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Card<'a> {
    pub number: &'a str,
    pub month: u32,
    pub year: u32,
}

/// Answered with a transaction number. The card is checked, but no money moves.
#[derive(Serialize, Deserialize)]
pub struct Charge<'a> {
    #[serde(borrow)]
    pub card: Card<'a>,
    pub amount: Money,
}

impl Question for Charge<'_> {
    const SERVICE: Service = Service::Payment;
}

pub fn charge(Charge { card, .. }: Charge) -> Result<u64, Fault> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let this_month = 1970 * 12 + now.as_secs() / SECONDS_IN_MEAN_MONTH;
    if !passes_luhn(card.number) {
        Err(Fault::Refused(402, "That is not a valid card number.".into()))
    } else if !(1..=12).contains(&card.month) {
        Err(Fault::bad_request("The card's month must be from 1 to 12."))
    } else if u64::from(card.year) * 12 + u64::from(card.month) <= this_month {
        Err(Fault::Refused(402, "That card has expired.".into()))
    } else {
        Ok(fastrand::u64(..))
    }
}

fn passes_luhn(number: &str) -> bool {
    let digits = number.chars().rev().filter(|c| !matches!(c, ' ' | '-')).map(|c| c.to_digit(10));
    let Some(digits) = digits.collect::<Option<Vec<_>>>() else { return false };
    let weigh = |(place, digit): (usize, &u32)| {
        if place % 2 == 0 { *digit } else { digit * 2 % 10 + digit / 5 }
    };
    (12..=19).contains(&digits.len()) && digits.iter().enumerate().map(weigh).sum::<u32>() % 10 == 0
}
