//! The API server, as a pod's service account reaches it.

use std::fmt::Debug;
use std::hash::Hash;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::store::{Store, Writer};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;

/// The server ends each watch after this long, so a longer silence means that it is lost.
const WATCH_SECONDS: u32 = 30;
const RETRY: Duration = Duration::from_secs(1);

pub fn connect() -> Result<Client> {
    let cure = "this runs in a pod, which `kubectl apply -f kubernetes/` starts";
    let mut config = Config::incluster().with_context(|| format!("no cluster is known; {cure}"))?;
    config.read_timeout = Some(Duration::from_secs((2 * WATCH_SECONDS).into()));
    Ok(config.try_into()?)
}

/// A copy of the objects that have `labels`, which a watch keeps up to date. Returns once it is
/// complete. `on_change` is called after each change, with the object if it is still there.
pub async fn follow<K>(
    client: &Client,
    kind: K::DynamicType,
    labels: &str,
    on_change: impl Fn(Option<&K>) + 'static,
) -> Result<Store<K>>
where
    K: Resource<DynamicType: Clone + Eq + Hash> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let (api, plural) = (Api::<K>::all_with(client.clone(), &kind), K::plural(&kind).into_owned());
    let writer = Writer::new(kind);
    let store = writer.as_reader();
    let events = watcher(api, watcher::Config::default().labels(labels).timeout(WATCH_SECONDS));
    let events = events.modify(|it| it.meta_mut().managed_fields = None).reflect(writer);
    tokio::task::spawn_local(async move {
        let mut events = pin!(events);
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(object) | Event::InitApply(object)) => on_change(Some(&object)),
                Ok(_) => on_change(None),
                Err(error) => {
                    tracing::warn!("cannot follow {plural}: {error}; trying again");
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    });
    store.wait_until_ready().await?;
    Ok(store)
}

/// The server's own words, if it has answered.
pub fn cause(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error { status.message.clone() } else { error.to_string() }
}
