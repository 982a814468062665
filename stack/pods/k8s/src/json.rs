//! JSON in which an absent field means an empty one.

use anyhow::{Context, Result, anyhow};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::Value;

pub trait Json {
    fn text(&self) -> &str;
    fn items(&self) -> &[Value];
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }
}

/// Adds to a list that may be absent.
pub fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = Value::Array(vec![item]),
    }
}

/// A body of at most `limit` bytes.
pub async fn read(body: Incoming, limit: usize) -> Result<Value> {
    let bytes = Limited::new(body, limit).collect().await.map_err(|error| anyhow!(error))?;
    serde_json::from_slice(&bytes.to_bytes()).context("the body is not JSON")
}
