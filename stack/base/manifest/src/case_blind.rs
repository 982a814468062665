//! Reads TOML into a schema, so that case matters only in the user's own text.
//!
//! The type decides. A struct's keys and an enum's keywords are case-blind, and so are the names in
//! a field that says `deserialize_with = "names"`. Any other string stays as it was written.

use std::fmt::{self, Display};
use std::marker::PhantomData;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use toml::Spanned;
use toml::de::{DeValue, ValueDeserializer};

const MARK: &str = "offpath::CaseBlind";

/// A name, a list of names, or a table with names for keys.
pub struct CaseBlind<T>(pub T);

struct Inner<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Inner<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("names")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<T, D::Error> {
        T::deserialize(inner)
    }
}

pub(crate) fn names<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<T, D::Error> {
    from.deserialize_newtype_struct(MARK, Inner(PhantomData))
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for CaseBlind<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        names(from).map(Self)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct Fault {
    cause: String,
    /// Of the innermost value that it is about.
    pub offset: Option<usize>,
}

impl de::Error for Fault {
    fn custom<T: Display>(cause: T) -> Self {
        let cause = cause.to_string().replacen("unknown field", "unknown key", 1);
        Self { cause: cause.replacen("missing field", "missing key", 1), offset: None }
    }
}

pub(crate) struct Value<'a>(pub Spanned<DeValue<'a>>);

fn fold(value: &mut DeValue) -> Result<(), Fault> {
    match value {
        DeValue::String(text) => *text = text.trim().to_lowercase().into(),
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| fold(item.get_mut()))?,
        DeValue::Table(table) => {
            for (key, value) in std::mem::take(table) {
                let folded = key.get_ref().to_lowercase();
                if table.insert(Spanned::new(key.span(), folded.clone().into()), value).is_some() {
                    let cause = format!("`{folded}` is given twice; case does not matter");
                    return Err(Fault { cause, offset: Some(key.span().start) });
                }
            }
        }
        _ => {}
    }
    Ok(())
}

impl<'de> Value<'de> {
    fn folded(mut self) -> Result<Self, Fault> {
        fold(self.0.get_mut()).map(|()| self)
    }

    /// Leaves a value that has no parts to the TOML library.
    fn scalar<T>(
        self,
        read: impl FnOnce(ValueDeserializer<'de>) -> Result<T, toml::de::Error>,
    ) -> Result<T, Fault> {
        read(self.0.into()).map_err(|error| de::Error::custom(error.message().trim_end()))
    }
}

/// An array's items, or a table's keys and values in turn.
struct Parts<'a>(std::vec::IntoIter<Spanned<DeValue<'a>>>);

impl<'de> SeqAccess<'de> for Parts<'de> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        let Some(part) = self.0.next() else { return Ok(None) };
        let here = Some(part.span().start);
        let read = seed.deserialize(Value(part));
        read.map(Some).map_err(|fault| Fault { offset: fault.offset.or(here), ..fault })
    }
}

impl<'de> MapAccess<'de> for Parts<'de> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        Ok(self.next_element_seed(seed)?.expect("a key has a value"))
    }
}

impl<'de> Deserializer<'de> for Value<'de> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let span = self.0.span();
        match self.0.into_inner() {
            DeValue::Array(items) => {
                let (count, mut parts) = (items.len(), Parts(Vec::from_iter(items).into_iter()));
                let read = visitor.visit_seq(&mut parts)?;
                match count - parts.0.len() {
                    taken if taken < count => {
                        Err(de::Error::invalid_length(count, &&*format!("{taken} items")))
                    }
                    _ => Ok(read),
                }
            }
            DeValue::Table(table) => {
                let parts = table.into_iter().flat_map(|(key, value)| {
                    [Spanned::new(key.span(), DeValue::String(key.into_inner())), value]
                });
                visitor.visit_map(Parts(Vec::from_iter(parts).into_iter()))
            }
            other => Self(Spanned::new(span, other)).scalar(|it| it.deserialize_any(visitor)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.folded()?.deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        keywords: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.folded()?.scalar(|it| it.deserialize_enum(name, keywords, visitor))
    }

    /// An address, or the like, that is parsed from a string.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.folded()?.deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(if name == MARK { self.folded()? } else { self })
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_some(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char string bytes byte_buf unit unit_struct seq
        tuple tuple_struct map identifier ignored_any
    }
}
