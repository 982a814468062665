"""A pod in the shape that Istio's injector gives it, with a real Envoy and no control plane.

Envoy's listeners are those that istiod would send. One more does the agent's job of passing on the
app's probes.
"""

import json

from pods import OURS

IMAGE = "localhost/envoy:1"
TYPES = "type.googleapis.com/envoy.extensions.filters"
RULES = "-p 15001 -z 15006 -u 1337 -m REDIRECT -i * -x  -b * -d 15090,15021,15020"


def _address(host, port):
    return {"socket_address": {"address": host, "port_value": port}}


def _listener(name, port, cluster, prefix="/", rewrite="/"):
    route = {"match": {"prefix": prefix}, "route": {"cluster": cluster, "prefix_rewrite": rewrite}}
    marks = [{"header": {"key": "x-listener", "value": name}}]
    host = {"name": name, "domains": ["*"], "routes": [route], "response_headers_to_add": marks}
    router = {"name": "router", "typed_config": {"@type": f"{TYPES}.http.router.v3.Router"}}
    manager = {
        "@type": f"{TYPES}.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": name,
        "route_config": {"virtual_hosts": [host]},
        "http_filters": [router],
    }
    original = {"@type": f"{TYPES}.listener.original_dst.v3.OriginalDst"}
    return {
        "address": _address("0.0.0.0", port),
        "listener_filters": [{"name": "original", "typed_config": original}] * (name == cluster),
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    }


def _local(name, port):
    endpoints = [{"lb_endpoints": [{"endpoint": {"address": _address("127.0.0.1", port)}}]}]
    return {"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}}


_PASSTHROUGH = {"type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED"}
_SOURCE = {"source_address": {"address": "127.0.0.6", "port_value": 0}}
_ENVOY = {
    "admin": {"address": _address("127.0.0.1", 15000)},
    "static_resources": {
        "listeners": [
            _listener("inbound", 15006, "inbound"),
            _listener("outbound", 15001, "outbound"),
            _listener("health", 15021, "admin", "/healthz/ready", "/ready"),
            _listener("metrics", 15090, "admin"),
            _listener("agent", 15020, "app", "/app-health/app/readyz"),
        ],
        "clusters": [
            {"name": "inbound", "upstream_bind_config": _SOURCE, **_PASSTHROUGH},
            {"name": "outbound", **_PASSTHROUGH},
            _local("admin", 15000),
            _local("app", 8080),
        ],
    },
}
BOOTSTRAP = {"metadata": {"name": "envoy"}, "data": {"envoy.json": json.dumps(_ENVOY)}}


def _probe(port, path):
    get = {"port": port, "path": path}
    return {"httpGet": get, "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 600}


def injected(pod):
    metadata, spec = pod["metadata"], pod["spec"]
    metadata["labels"]["service.istio.io/canonical-name"] = metadata["name"]
    metadata["annotations"][OURS + "dpu-containers"] = "istio-proxy"
    fields = {
        "POD_NAME": "metadata.name",
        "INSTANCE_IP": "status.podIP",
        "HOST_IP": "status.hostIP",
    }
    mounts = {"istio-envoy": "/etc/istio/proxy", "istio-podinfo": "/etc/istio/pod", "boot": "/boot"}
    init = {
        "name": "istio-init",
        "image": IMAGE,
        "args": ["istio-iptables", *RULES.split(" "), "--log_output_level=default:info"],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}, "runAsUser": 0},
    }
    proxy = {
        "name": "istio-proxy",
        "image": IMAGE,
        "restartPolicy": "Always",
        "command": [
            "envoy",
            "-c",
            "/boot/envoy.json",
            "--concurrency",
            "1",
            "--disable-hot-restart",
        ],
        "ports": [{"name": "http-envoy-prom", "containerPort": 15090}],
        "env": [
            *({"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in fields.items()),
            {
                "name": "ISTIO_CPU_LIMIT",
                "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}},
            },
        ],
        "startupProbe": _probe(15021, "/healthz/ready"),
        "readinessProbe": _probe(15021, "/healthz/ready"),
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        "securityContext": {
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "runAsUser": 1337,
            "runAsGroup": 1337,
        },
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    spec["initContainers"] = [init, proxy]
    spec["containers"][0]["readinessProbe"] = _probe(15020, "/app-health/app/readyz")
    items = [
        {"path": it, "fieldRef": {"fieldPath": f"metadata.{it}"}}
        for it in ("labels", "annotations")
    ]
    spec["volumes"] += [
        {"name": "istio-envoy", "emptyDir": {"medium": "Memory"}},
        {"name": "istio-podinfo", "downwardAPI": {"items": items}},
        {"name": "boot", "configMap": {"name": "envoy"}},
    ]
    return pod
