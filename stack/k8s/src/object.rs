//! Reading Kubernetes objects, in which an absent field means an empty one.

use serde_json::Value;

pub trait Object {
    fn text(&self) -> &str;
    fn items(&self) -> &[Value];
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;
    fn uid(&self) -> &str;
    fn label(&self, key: &str) -> Option<&str>;
    fn annotation(&self, key: &str) -> Option<&str>;
    /// Null if it has none of this type.
    fn condition(&self, kind: &str) -> &Value;
    fn is_being_deleted(&self) -> bool;

    fn has_ended(&self) -> bool;
    /// The uid of the controller that would replace it.
    fn owner(&self) -> Option<&str>;

    fn is_ready(&self) -> bool {
        self.condition("Ready")["status"] == "True"
    }
}

impl Object for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    fn namespace(&self) -> &str {
        self["metadata"]["namespace"].text()
    }

    fn uid(&self) -> &str {
        self["metadata"]["uid"].text()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self["metadata"]["labels"][key].as_str()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    fn condition(&self, kind: &str) -> &Value {
        let conditions = self["status"]["conditions"].items();
        conditions.iter().find(|it| it["type"] == kind).unwrap_or(&Value::Null)
    }

    fn is_being_deleted(&self) -> bool {
        !self["metadata"]["deletionTimestamp"].is_null()
    }

    fn has_ended(&self) -> bool {
        matches!(self["status"]["phase"].text(), "Succeeded" | "Failed")
    }

    fn owner(&self) -> Option<&str> {
        let owners = self["metadata"]["ownerReferences"].items();
        owners.iter().find(|it| it["controller"] == true)?["uid"].as_str()
    }
}

/// Adds to a list that may be absent.
pub fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = Value::Array(vec![item]),
    }
}
