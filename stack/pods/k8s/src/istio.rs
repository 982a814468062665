//! A pod as Istio's injector writes it.
//!
//! Its init container would put iptables rules in the host half, where the proxy is not. So its
//! arguments become hetero-netns's interception, and the container goes.

use anyhow::{Result, anyhow, bail, ensure};
use offpath_intercept::Intercept;
use serde_json::Value;

use crate::json::Json;

pub const PROXY: &str = "istio-proxy";
/// The label that keeps the injector from a pod.
pub const INJECT: &str = "sidecar.istio.io/inject";
const PROGRAM: &str = "istio-iptables";

fn words(container: &Value) -> impl Iterator<Item = &str> {
    ["command", "args"].into_iter().flat_map(|it| container[it].items()).map(Json::text)
}

fn translate<'a>(mut words: impl Iterator<Item = &'a str>) -> Result<Intercept> {
    let mut parts = Vec::new();
    while let Some(flag) = words.next() {
        ensure!(flag != "--run-validation", "Istio's CNI plugin has its own rules; turn that off");
        if flag.starts_with("--log") {
            continue;
        }
        let value = words.next().unwrap_or_default().trim_matches('\'');
        let key = match (flag, value) {
            ("-m", "REDIRECT") | ("-i" | "-b", "*") | ("-q" | "-k" | "-c", "") => continue,
            ("-z", _) => "inbound",
            ("-p", _) => "outbound",
            ("-u", _) => "uid",
            ("-d", _) => "exclude_inbound",
            ("-o", _) => "exclude_outbound",
            ("-x", _) => "exclude_networks",
            _ => bail!(
                "a split pod cannot intercept as `{PROGRAM} {flag} {value}` does; leave that setting at Istio's default"
            ),
        };
        parts.push(format!("{key}={value}"));
    }
    parts.join(",").parse().map_err(|fault| anyhow!("cannot follow `{PROGRAM}`: {fault}"))
}

/// Takes that container out of `spec`, if it has one.
pub fn take_interception(spec: &mut Value) -> Result<Option<Intercept>> {
    let sets_rules = |it: &mut Value| words(it).any(|it| it.ends_with(PROGRAM));
    let all = spec.get_mut("initContainers").and_then(Value::as_array_mut);
    let Some(init) = all.and_then(|it| it.extract_if(.., sets_rules).next()) else {
        return Ok(None);
    };
    translate(words(&init).skip_while(|it| !it.ends_with(PROGRAM)).skip(1)).map(Some)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn take(more: &str) -> Result<Option<Intercept>> {
        let usual = "istio-iptables -p 15001 -z 15006 -u 1337 -m REDIRECT -x  -d 15090,15021";
        let args = Vec::from_iter(usual.split(' ').chain(more.split(' ')));
        let mut spec = json!({ "initContainers": [{ "args": args }, { "name": "other" }] });
        take_interception(&mut spec)
            .inspect(|_| assert_eq!(spec["initContainers"].items().len(), 1))
    }

    #[test]
    fn the_injector_s_arguments_become_an_interception_or_a_refusal() {
        let found = take("-i * -b * -o 5432 --log_output_level=default:info").unwrap().unwrap();
        let expected = "inbound=15006,outbound=15001,uid=1337,exclude_inbound=15090,15021,exclude_outbound=5432";
        assert_eq!(found.to_string(), expected);
        for (more, cause) in
            [("-m TPROXY", "TPROXY"), ("-b 80", "-b 80"), ("--run-validation", "CNI")]
        {
            assert!(take(more).unwrap_err().to_string().contains(cause), "{more}");
        }
    }
}
