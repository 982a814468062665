//! A copy of the objects of one kind, which a watch keeps up to date.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http_body_util::BodyExt;
use hyper::Method;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::api::Api;
use crate::object::Object;

const PAGE: usize = 500;
/// The server ends each watch after this long, so one that lasts twice that has lost it.
const WATCH: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(1);

/// By `NAME`, or by `NAMESPACE/NAME`.
type Objects<T> = BTreeMap<String, T>;

pub struct Mirror<T>(Rc<RefCell<Objects<T>>>);

struct Feed<T> {
    api: Api,
    path: String,
    digest: Box<dyn Fn(Value) -> Option<T>>,
    objects: Rc<RefCell<Objects<T>>>,
    changed: Rc<Notify>,
}

fn key(object: &Value) -> String {
    match object.namespace() {
        "" => object.name().into(),
        namespace => format!("{namespace}/{}", object.name()),
    }
}

impl<T: 'static> Mirror<T> {
    /// Returns once it is complete. `query` is such as `nodes?` or `pods?labelSelector=x&`, and
    /// `digest` gives what is to be kept of an object.
    pub async fn start(
        api: &Api,
        query: &str,
        changed: Rc<Notify>,
        digest: impl Fn(Value) -> Option<T> + 'static,
    ) -> Self {
        let (api, path, objects) = (api.clone(), format!("/api/v1/{query}"), Rc::default());
        let mirror = Self(Rc::clone(&objects));
        let feed = Feed { api, path, digest: Box::new(digest), objects, changed };
        let mut version = feed.fill().await;
        tokio::task::spawn_local(async move {
            loop {
                if let Err(error) = feed.watch(&mut version).await {
                    feed.pause(&error).await;
                    version = feed.fill().await;
                }
            }
        });
        mirror
    }

    /// It must not be held across an `await`.
    pub fn now(&self) -> Ref<'_, Objects<T>> {
        self.0.borrow()
    }
}

impl<T> Feed<T> {
    async fn pause(&self, error: &anyhow::Error) {
        offpath_os::say!("cannot follow {}: {error:#}; trying again", self.path);
        sleep(RETRY).await;
    }

    /// Returns the version from which to watch.
    async fn fill(&self) -> String {
        loop {
            match self.list().await {
                Ok(version) => return version,
                Err(error) => self.pause(&error).await,
            }
        }
    }

    async fn list(&self) -> Result<String> {
        let (mut objects, mut next) = (Objects::new(), String::new());
        loop {
            let path = format!("{}limit={PAGE}&continue={next}", self.path);
            let mut page = self.api.call(Method::GET, &path, None).await?;
            for object in page["items"].as_array_mut().into_iter().flat_map(std::mem::take) {
                let key = key(&object);
                objects.extend((self.digest)(object).map(|it| (key, it)));
            }
            let list = &page["metadata"];
            next = form_urlencoded::byte_serialize(list["continue"].text().as_bytes()).collect();
            if next.is_empty() {
                self.objects.replace(objects);
                self.changed.notify_one();
                return Ok(list["resourceVersion"].text().into());
            }
        }
    }

    async fn watch(&self, version: &mut String) -> Result<()> {
        let path = format!(
            "{}watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={version}",
            self.path,
            WATCH.as_secs()
        );
        let mut events = self.api.open(Method::GET, &path, None).await?;
        let follow = async {
            let mut pending = Vec::new();
            while let Some(frame) = events.frame().await {
                pending.extend(frame?.into_data().unwrap_or_default());
                while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                    *version = self.apply(serde_json::from_slice(&pending[..end])?)?;
                    pending.drain(..=end);
                }
            }
            Ok(())
        };
        timeout(2 * WATCH, follow).await.context("the API server is silent")?
    }

    fn apply(&self, mut event: Value) -> Result<String> {
        let object = event.get_mut("object").context("an event has no object")?.take();
        let (key, version) = (key(&object), object["metadata"]["resourceVersion"].text().into());
        let kept = match event["type"].text() {
            "ADDED" | "MODIFIED" => (self.digest)(object),
            "DELETED" => None,
            "BOOKMARK" => return Ok(version),
            _ => bail!("{}", object["message"].text()),
        };
        match kept {
            Some(kept) => self.objects.borrow_mut().insert(key, kept),
            None => self.objects.borrow_mut().remove(&key),
        };
        self.changed.notify_one();
        Ok(version)
    }
}
