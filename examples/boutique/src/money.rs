//! Amounts in whole minor units, so that a total is exactly the sum of the lines shown.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An ISO 4217 code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Currency(pub [u8; 3]);

impl Currency {
    pub const USD: Self = Self(*b"USD");

    pub fn parse(code: &str) -> Option<Self> {
        let code: [u8; 3] = code.trim().as_bytes().try_into().ok()?;
        let is_code = code.iter().all(u8::is_ascii_alphabetic);
        is_code.then(|| Self(code.map(|letter| letter.to_ascii_uppercase())))
    }

    pub fn code(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or("???")
    }

    /// How many minor units make one major.
    pub fn scale(self) -> u64 {
        if &self.0 == b"JPY" { 1 } else { 100 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Money {
    pub currency: Currency,
    pub minor: u64,
}

impl Money {
    pub fn cents(minor: u64) -> Self {
        Self { currency: Currency::USD, minor }
    }

    pub fn times(self, quantity: u32) -> Self {
        Self { minor: self.minor * u64::from(quantity), ..self }
    }

    /// # Panics
    /// If the currencies differ.
    pub fn plus(self, other: Self) -> Self {
        assert_eq!(self.currency, other.currency);
        Self { minor: self.minor + other.minor, ..self }
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let prefix = match &self.currency.0 {
            b"USD" => "$",
            b"EUR" => "€",
            b"GBP" => "£",
            b"JPY" => "¥",
            _ => self.currency.code(),
        };
        match self.currency.scale() {
            1 => write!(f, "{prefix}{}", self.minor),
            _ => write!(f, "{prefix}{}.{:02}", self.minor / 100, self.minor % 100),
        }
    }
}
