//! The chained CNI plugin. It hands a split pod's namespace to the daemon, and passes the result of
//! the plugins before it on unchanged.

use std::collections::BTreeMap;
use std::env;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin_socket::{self, Absent, Join, Request};

const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
const PREFIX: &str = "heteropod.offpath/";

/// The specification's error codes. Those from 100 are a plugin's own.
#[derive(Clone, Copy)]
enum Code {
    Version = 1,
    Environment = 4,
    Decoding = 6,
    Configuration = 7,
    TryAgain = 11,
    Refused = 100,
}

struct Failure(Code, String);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    cni_version: String,
    state_dir: Option<PathBuf>,
    #[serde(default)]
    runtime_config: RuntimeConfig,
    prev_result: Option<Value>,
}

#[derive(Default, Deserialize)]
struct RuntimeConfig {
    #[serde(rename = "io.kubernetes.cri.pod-annotations")]
    annotations: Option<BTreeMap<String, String>>,
}

fn variable(name: &str) -> Result<String, Failure> {
    let value = env::var(name).ok().filter(|it| !it.is_empty());
    value.ok_or_else(|| Failure(Code::Environment, format!("the runtime must set {name}")))
}

fn kubernetes_namespace() -> Option<String> {
    let arguments = env::var("CNI_ARGS").ok()?;
    arguments.split(';').find_map(|it| it.strip_prefix("K8S_POD_NAMESPACE=")).map(Into::into)
}

impl Config {
    fn text(&self, name: &str) -> Option<&String> {
        self.runtime_config.annotations.as_ref()?.get(&format!("{PREFIX}{name}"))
    }

    fn annotation<T: FromStr<Err = String>>(&self, name: &str) -> Result<Option<T>, Failure> {
        self.text(name).map(|text| text.parse()).transpose().map_err(|fault| {
            Failure(Code::Configuration, format!("the annotation {PREFIX}{name}: {fault}"))
        })
    }

    fn address(&self) -> Option<Ipv4Addr> {
        let ips = self.prev_result.as_ref()?["ips"].as_array()?;
        let mut all =
            ips.iter().filter_map(|it| it["address"].as_str()?.split('/').next()?.parse().ok());
        all.find(|it: &Ipv4Addr| !it.is_loopback())
    }

    /// `None` for a pod that is not split.
    fn half(&self) -> Result<Option<Join>, Failure> {
        let Some(pair) = self.annotation("pair")? else { return Ok(None) };
        let side = self.annotation("side")?.ok_or_else(|| {
            let fault = format!("a pod with {PREFIX}pair needs {PREFIX}side, as `host` or `dpu`");
            Failure(Code::Configuration, fault)
        })?;
        Ok(Some(Join {
            pair,
            netns: variable("CNI_NETNS")?.into(),
            address: self.address(),
            intercept: self.annotation("intercept")?,
            side: Some(side),
            realm: kubernetes_namespace(),
            container: Some(variable("CNI_CONTAINERID")?),
        }))
    }

    fn ask(&self, request: &Request) -> Result<crate::status::Status, Failure> {
        let folder = self.state_dir.clone().unwrap_or(admin_socket::DEFAULT_FOLDER.into());
        admin_socket::ask(&folder, request).map_err(|error| {
            let code = if error.is::<Absent>() { Code::TryAgain } else { Code::Refused };
            Failure(code, format!("{error:#}"))
        })
    }

    fn add(&self) -> Result<Value, Failure> {
        let Some(result) = self.prev_result.clone() else {
            let fault = "offpath-netns makes no network; list it after the plugin that does";
            return Err(Failure(Code::Configuration, fault.into()));
        };
        if let Some(half) = self.half()? {
            self.ask(&Request::Join(half))?;
        }
        Ok(result)
    }

    fn check(&self) -> Result<(), Failure> {
        let Some(half) = self.half()? else { return Ok(()) };
        let pairs = self.ask(&Request::Status)?.pairs;
        let fault =
            match pairs.into_iter().find(|it| it.pair == half.pair && it.netns == half.netns) {
                Some(found) => found.error,
                None => Some("the daemon does not have this half; make the pod again".into()),
            };
        fault.map_or(Ok(()), |fault| Err(Failure(Code::Refused, fault)))
    }

    fn delete(&self) -> Result<(), Failure> {
        // A runtime need not repeat the annotations.
        if self.runtime_config.annotations.is_some() && self.text("pair").is_none() {
            return Ok(());
        }
        match self.ask(&Request::Delete(variable("CNI_CONTAINERID")?)) {
            // The rules end with the namespace, and the next daemon finds that gone.
            Ok(_) | Err(Failure(Code::TryAgain, _)) => Ok(()),
            Err(failure) => Err(failure),
        }
    }
}

fn answer(command: &str, input: serde_json::Result<Value>) -> Result<Option<Value>, Failure> {
    if command == "VERSION" {
        return Ok(Some(json!({ "supportedVersions": VERSIONS })));
    }
    let config: Config = input.and_then(serde_json::from_value).map_err(|error| {
        Failure(Code::Decoding, format!("standard input is not a CNI configuration: {error}"))
    })?;
    if !VERSIONS.contains(&&*config.cni_version) {
        let fault = format!("cniVersion is {:?}; use one of {VERSIONS:?}", config.cni_version);
        return Err(Failure(Code::Version, fault));
    }
    match command {
        "ADD" => config.add().map(Some),
        "CHECK" => config.check().map(|()| None),
        "DEL" => config.delete().map(|()| None),
        // Ordinary pods need no daemon, and the daemon collects its own garbage.
        "STATUS" | "GC" => Ok(None),
        _ => Err(Failure(Code::Environment, format!("CNI_COMMAND {command:?} is unknown"))),
    }
}

pub fn run(command: &str) -> ExitCode {
    let input: serde_json::Result<Value> = serde_json::from_reader(io::stdin().lock());
    let version = input.as_ref().ok().and_then(|it| it.get("cniVersion")).cloned();
    let (output, status) = match answer(command, input) {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(Failure(code, text)) => {
            (Some(json!({ "code": code as u32, "msg": text })), ExitCode::FAILURE)
        }
    };
    let Some(mut output) = output else { return status };
    if let Some(fields) = output.as_object_mut() {
        fields
            .entry("cniVersion")
            .or_insert(version.unwrap_or(VERSIONS[VERSIONS.len() - 1].into()));
    }
    writeln!(io::stdout(), "{output}").map_or(ExitCode::FAILURE, |()| status)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(annotations: Value) -> Value {
        let ips = ["127.0.0.1/8", "2001:db8::5/64", "10.0.0.5/24"].map(|it| json!({"address": it}));
        json!({
            "cniVersion": "1.0.0",
            "stateDir": "/nonexistent",
            "prevResult": { "ips": ips },
            "runtimeConfig": { "io.kubernetes.cri.pod-annotations": annotations },
        })
    }

    fn ask(command: &str, config: Value) -> Result<Option<Value>, u32> {
        answer(command, Ok(config)).map_err(|Failure(code, _)| code as u32)
    }

    #[test]
    fn an_ordinary_pod_needs_no_daemon_and_keeps_its_result() {
        let config = pod(json!({}));
        assert_eq!(ask("ADD", config.clone()), Ok(Some(config["prevResult"].clone())));
        assert_eq!(ask("CHECK", config.clone()), Ok(None));
        assert_eq!(ask("DEL", config), Ok(None));
    }

    #[test]
    fn a_pod_s_address_is_its_first_ipv4_one_that_is_not_loopback() {
        let config: Config = serde_json::from_value(pod(json!({}))).unwrap();
        assert_eq!(config.address(), Some([10, 0, 0, 5].into()));
    }

    #[test]
    fn each_mistake_has_the_specification_s_code() {
        assert_eq!(ask("ADD", json!({ "cniVersion": "0.2.0" })), Err(1));
        assert_eq!(ask("MEND", pod(json!({}))), Err(4));
        assert_eq!(ask("ADD", json!([])), Err(6));
        assert_eq!(ask("ADD", json!({ "cniVersion": "1.0.0" })), Err(7));
        assert_eq!(ask("ADD", pod(json!({ "heteropod.offpath/pair": "no-side" }))), Err(7));
    }
}
