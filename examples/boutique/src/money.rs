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

    /// Letters only, for a currency made by `parse`.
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

/// Lets templates write it without the formatting machinery.
impl askama::FastWritable for Money {
    fn write_into<W: fmt::Write + ?Sized>(
        &self,
        out: &mut W,
        _: &dyn askama::Values,
    ) -> askama::Result<()> {
        let mut digits = itoa::Buffer::new();
        match &self.currency.0 {
            b"USD" => out.write_str("$")?,
            b"EUR" => out.write_str("€")?,
            b"GBP" => out.write_str("£")?,
            b"JPY" => out.write_str("¥")?,
            _ => write!(out, "{} ", self.currency.code())?,
        }
        if self.currency.scale() == 1 {
            return Ok(out.write_str(digits.format(self.minor))?);
        }
        out.write_str(digits.format(self.minor / 100))?;
        let cents = (self.minor % 100) as u8;
        Ok([b'.', b'0' + cents / 10, b'0' + cents % 10]
            .into_iter()
            .try_for_each(|it| out.write_char(it.into()))?)
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        askama::FastWritable::write_into(self, f, askama::NO_VALUES).map_err(|_| fmt::Error)
    }
}
