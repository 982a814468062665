"""Pods for tests: BusyBox's web server as the app, and HAProxy as its sidecar."""

import json
import re
import subprocess
from contextlib import suppress

from offpath import installation
from offpath.kubernetes.control import PODS, is_ready

IMAGE = "localhost/tools:1"
OURS = "heteropod.offpath/"
INTERCEPT = "inbound=15006,outbound=15001,uid=1337"
#: It tells of each connection's original destination, and is healthy while it can reach the app.
HAPROXY = """\
global
    maxconn 100
    nbthread 1
defaults
    mode http
    timeout connect 5s
    timeout client 20s
    timeout server 20s
listen inbound
    bind :15006
    http-response set-header x-inbound %[dst]:%[dst_port]
    server app 127.0.0.1:8080 check inter 500ms rise 1 fall 10
listen outbound
    bind 127.0.0.1:15001
    http-response set-header x-outbound %[dst]:%[dst_port]
    server original 0.0.0.0
listen private
    bind 127.0.0.1:15000
    http-request set-var(proc.sick) path,field(3,/) if { path_beg /sick/ }
    http-request return status 200 content-type text/plain lf-string "$POD at $IP on $NODE"
listen health
    bind :15021
    http-request return status 503 if { var(proc.sick) -m str yes }
    http-request return status 503 if { nbsrv(inbound) eq 0 }
    http-request return status 200
"""
FILES = {"metadata": {"name": "files"}, "data": {"haproxy.cfg": HAPROXY, "index.html": "the app"}}
MOUNTS = [{"name": "files", "mountPath": "/files"}]


def plain(name, **spec):
    command = ["busybox", "httpd", "-f", "-p", "8080", "-h", "/files"]
    app = {"name": "app", "image": IMAGE, "command": command, "volumeMounts": [*MOUNTS]}
    spec = {
        "containers": [app],
        "volumes": [{"name": "files", "configMap": {"name": "files"}}],
        "terminationGracePeriodSeconds": 1,
        **spec,
    }
    return {"metadata": {"name": name, "labels": {"app": name}, "annotations": {}}, "spec": spec}


def meshed(name, proxy=None, annotations=None, **spec):
    fields = {"POD": "metadata.name", "IP": "status.podIP", "NODE": "spec.nodeName"}
    sidecar = {
        "name": "proxy",
        "image": IMAGE,
        "command": ["haproxy", "-f", "/files/haproxy.cfg"],
        "env": [
            {"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in fields.items()
        ],
        "securityContext": {"runAsUser": 1337},
        "readinessProbe": {
            "httpGet": {"port": 15021},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 2,
        },
        "volumeMounts": [*MOUNTS],
    }
    pod = plain(name, **spec)
    pod["spec"]["containers"].append(sidecar | (proxy or {}))
    ours = {"dpu-containers": "proxy", "intercept": INTERCEPT, **(annotations or {})}
    pod["metadata"]["annotations"] = {OURS + key: it for key, it in ours.items() if it is not None}
    return pod


#: Leaves a server that keeps what it is first told.
WITNESS = "busybox nc -l -p 7000 -e busybox dd of=/dev/shm/heard </dev/null >/dev/null 2>&1 &"


def ordered(name):
    """Sidecars on alternate sides, each slow to listen, and each needing the one before it.

    As the app stops, it fetches a page from the DPU's, and passes that to /dev/shm/witness.
    """

    def fetch(port):
        return f"busybox wget -qO- http://127.0.0.1:{port}/"

    def sidecar(name, first, port):
        serve = f"{first} && busybox sleep 1 && exec busybox httpd -f -p {port} -h /files"
        probe = {"exec": {"command": fetch(port).split()}, "periodSeconds": 1, "timeoutSeconds": 10}
        return {
            "name": name,
            "image": IMAGE,
            "restartPolicy": "Always",
            "command": ["busybox", "sh", "-c", f"trap exit TERM; ({serve}) & wait $!"],
            "startupProbe": probe | {"failureThreshold": 60},
            "volumeMounts": [*MOUNTS, {"name": "info", "mountPath": "/info"}],
        }

    pod = plain(name, terminationGracePeriodSeconds=20)
    pod["metadata"]["annotations"] = {OURS + "dpu-containers": "side"}
    spec, tell = pod["spec"], "busybox nc $(busybox cat /dev/shm/witness) 7000"
    spec["initContainers"] = [sidecar("early", "true", 9000), sidecar("side", fetch(9000), 9001)]
    stop = f"busybox sleep 2; {fetch(9001)} | {tell}; exit"
    script = f"{fetch(9001)} || exit; trap '{stop}' TERM; busybox sleep 600 & wait"
    spec["containers"][0]["command"] = ["busybox", "sh", "-c", script]
    items = [{"path": it, "fieldRef": {"fieldPath": f"metadata.{it}"}} for it in ("name", "labels")]
    spec["volumes"].append({"name": "info", "downwardAPI": {"items": items}})
    return pod


def deployment(pod):
    metadata = pod["metadata"]
    template = {"metadata": {k: v for k, v in metadata.items() if k != "name"}, "spec": pod["spec"]}
    spec = {"selector": {"matchLabels": metadata["labels"]}, "template": template}
    return {"metadata": {"name": metadata["name"]}, "spec": spec}


def annotation(pod, key):
    return pod["metadata"].get("annotations", {}).get(OURS + key)


def containers(pod):
    return [container["name"] for container in pod["spec"]["containers"]]


class Pods:
    """What tests do with the pods of a cluster's default namespace."""

    def __init__(self, cluster):
        self.cluster, self.api = cluster, cluster.api

    def create(self, pod, dry=False):
        return self.api.call("POST", PODS + "?dryRun=All" * dry, pod)

    def deploy(self, pod):
        self.api.call("POST", "/apis/apps/v1/namespaces/default/deployments", deployment(pod))

    def delete(self, pod):
        self.api.call("DELETE", f"{PODS}/{pod['metadata']['name']}")

    def of(self, app):
        return self.api.pods(query=f"labelSelector=app={app}")

    def halves(self, pod):
        """Its DPU halves."""
        pair, found = annotation(pod, "pair"), self.api.pods()
        return [
            it for it in found if (annotation(it, "pair"), annotation(it, "side")) == (pair, "dpu")
        ]

    def await_(self, app, what="ready", probe=is_ready):
        """The app's one pod, once `probe` holds for it."""

        def find():
            found = self.of(app)
            return found[0] if len(found) == 1 and probe(found[0]) else None

        return self.cluster.await_(f"{app} is {what}", find)

    def await_whole(self, app):
        return self.await_(app, "whole", lambda pod: annotation(pod, "fallback") and is_ready(pod))

    def _attempt(self, command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = {"PATH": installation.search_path()}
        return subprocess.run(command, env=environment, timeout=60, **pipes, **options)

    def apply(self, objects, verb="apply"):
        done = self._attempt([*self.api.kubectl, verb, "--filename=-"], input=objects)
        assert done.returncode == 0, done.stdout

    def attempt(self, pod, *command, container=None):
        """Runs a command, by default in its first container."""
        where = [pod["metadata"]["name"], f"--container={container or containers(pod)[0]}"]
        return self._attempt([*self.api.kubectl, "exec", *where, "--", *command])

    def wget(self, pod, url):
        """The response with its headers, or the error."""
        return self.attempt(pod, "busybox", "timeout", "20", "busybox", "wget", "-SqO-", url).stdout

    def listen(self, pod, port):
        """Leaves a server there. Returns its complaint, if any."""
        return self.attempt(pod, "busybox", "httpd", "-p", f"0.0.0.0:{port}", "-h", "/files").stdout

    def fetch(self, pod, port=8080, path="/"):
        """From outside any pod."""
        return self.cluster.network.request((pod["status"]["podIP"], port), "GET", path)

    def pairs(self, node):
        """What hetero-netns's daemon has there, by pair. None while it is down."""
        command = [*self.cluster.nodes[node].enter, "offpath-netns", "status", "--json"]
        with suppress(ValueError):
            pairs = json.loads(self._attempt(command).stdout)["pairs"]
            return {it["pair"].rpartition("/")[2].rpartition(".")[2]: it for it in pairs}
        return None

    def rules(self, node, namespace=None):
        """Every rule and route, and any tunnel, on a node or in one of its network namespaces."""
        inside = ["nsenter", f"--net={namespace}"] if namespace else []
        script = "nft --stateless list ruleset && ip rule && ip -4 route list table all"
        text = self.cluster.nodes[node].run(
            [*inside, "sh", "-c", f"{script} && ls /proc/net/dev_snmp6"]
        )
        # A tunnel that is made again has new ones.
        text = re.sub(r"(\w\w:){5}\w\w", "MAC", text)
        # The bridge and its ports come and go with ordinary pods.
        return sorted(it for it in text.splitlines() if "cni0" not in it and "veth" not in it)
