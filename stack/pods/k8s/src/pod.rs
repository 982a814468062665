//! Pods, with typed metadata and status.
//!
//! Their spec stays JSON. We rewrite it, and a typed one would drop the fields that a later
//! Kubernetes adds.

use k8s_openapi::api::core::v1::{self, PodCondition, PodStatus};
use kube::core::{ApiResource, Object};
use serde_json::Value;

pub type Pod = Object<Value, PodStatus>;

pub fn kind() -> ApiResource {
    ApiResource::erase::<v1::Pod>(&())
}

pub trait PodExt {
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;
    fn uid(&self) -> &str;
    fn label(&self, key: &str) -> Option<&str>;
    fn annotation(&self, key: &str) -> Option<&str>;
    fn annotate(&mut self, key: &str, value: impl Into<String>);
    fn condition(&self, kind: &str) -> Option<&PodCondition>;
    fn node(&self) -> Option<&str>;
    fn is_being_deleted(&self) -> bool;
    fn has_ended(&self) -> bool;
    /// The uid of the controller that would replace it.
    fn owner(&self) -> Option<&str>;

    fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|it| it.status == "True")
    }
}

impl PodExt for Pod {
    fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    fn label(&self, key: &str) -> Option<&str> {
        Some(self.metadata.labels.as_ref()?.get(key)?)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.metadata.annotations.as_ref()?.get(key)?)
    }

    fn annotate(&mut self, key: &str, value: impl Into<String>) {
        self.metadata.annotations.get_or_insert_default().insert(key.into(), value.into());
    }

    fn condition(&self, kind: &str) -> Option<&PodCondition> {
        self.status.as_ref()?.conditions.as_ref()?.iter().find(|it| it.type_ == kind)
    }

    fn node(&self) -> Option<&str> {
        self.spec["nodeName"].as_str()
    }

    fn is_being_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    fn has_ended(&self) -> bool {
        matches!(
            self.status.as_ref().and_then(|it| it.phase.as_deref()),
            Some("Succeeded" | "Failed")
        )
    }

    fn owner(&self) -> Option<&str> {
        let owners = self.metadata.owner_references.as_ref()?;
        Some(&owners.iter().find(|it| it.controller == Some(true))?.uid)
    }
}
