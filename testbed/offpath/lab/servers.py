"""nginx, HAProxy, Envoy and memcached: no logs, and connections that are never closed."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from offpath.targets import Place, Service, Target

_NGINX = """\
daemon off;
master_process off;
pid {name}.pid;
error_log stderr;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    keepalive_requests 1000000000;
    keepalive_timeout 1h;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    {upstream}
    server {{
        listen {address};
        location / {{ {action} }}
    }}
}}
"""

_UPSTREAM = """upstream next {{
        server {address};
        keepalive 256; keepalive_requests 1000000000; keepalive_timeout 50s;
    }}"""

# The buffer holds a whole page, so that a response takes one read and one write.
_PROXY = """
            proxy_pass http://next; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffer_size 16k; proxy_buffers 4 16k;
        """

_HAPROXY = """\
global
    nbthread 1
    maxconn 400
defaults
    mode {mode}
    {options}
    timeout connect 5s
    timeout client 1h
    timeout server 1h
"""

_ENVOY_TYPES = "type.googleapis.com/envoy.extensions.filters"


def proxy_config(name: str, listen: str, upstream: str) -> str:
    upstream = _UPSTREAM.format(address=upstream)
    return _NGINX.format(name=name, address=listen, upstream=upstream, action=_PROXY)


def balancer_config(name: str, listen: str, upstreams: Sequence[str]) -> str:
    """Gives each request to one of them at random."""
    servers = "; server ".join(upstreams)
    return proxy_config(name, listen, servers).replace("upstream next {", "upstream next { random;")


def site_config(name: str, listen: str, upstream: str, file: str) -> str:
    """A proxy as it is commonly run: with a master and workers, and a `file` that it sends."""
    action = f"{_PROXY} location = /{file} {{ root .; sendfile on; }}"
    upstream = _UPSTREAM.format(address=upstream)
    config = _NGINX.format(name=name, address=listen, upstream=upstream, action=action)
    # Root's workers would otherwise become nobody, who cannot read the file.
    return config.replace("master_process off;", "worker_processes 2; user root;")


def haproxy_command(
    target: Target,
    name: str,
    routes: Mapping[str, str],
    mode: Literal["http", "tcp"] = "http",
    splices: bool = False,
) -> list[str]:
    """`routes` gives the upstream of each address that it listens on."""
    options = ["http-reuse always"] * (mode == "http") + ["option splice-response"] * splices
    config = _HAPROXY.format(mode=mode, options="\n    ".join(options))
    for number, (address, upstream) in enumerate(routes.items()):
        config += f"listen front{number}\n    bind {address}\n    server next {upstream}\n"
    return ["haproxy", "-db", "-f", target.write(f"{name}.cfg", config)]


def _envoy_address(address: str) -> dict[str, Any]:
    host, _, port = address.rpartition(":")
    return {"address": {"socket_address": {"address": host, "port_value": int(port)}}}


def envoy_command(target: Target, name: str, routes: Mapping[str, str]) -> list[str]:
    """Like `haproxy_command`, for HTTP."""
    listeners, clusters = [], []
    for number, (address, upstream) in enumerate(routes.items()):
        own = f"next{number}"
        route = {"match": {"prefix": "/"}, "route": {"cluster": own}}
        router = {"@type": f"{_ENVOY_TYPES}.http.router.v3.Router"}
        manager = {
            "@type": f"{_ENVOY_TYPES}.network.http_connection_manager.v3.HttpConnectionManager",
            "stat_prefix": own,
            "generate_request_id": False,
            "route_config": {"virtual_hosts": [{"name": own, "domains": ["*"], "routes": [route]}]},
            "http_filters": [{"name": "router", "typed_config": router}],
        }
        chain = {"filters": [{"name": "http", "typed_config": manager}]}
        listeners.append({**_envoy_address(address), "filter_chains": [chain]})
        endpoints = [{"lb_endpoints": [{"endpoint": _envoy_address(upstream)}]}]
        assignment = {"cluster_name": own, "endpoints": endpoints}
        clusters.append({"name": own, "load_assignment": assignment})
    config = json.dumps({"static_resources": {"listeners": listeners, "clusters": clusters}})
    options = ["--concurrency", "1", "--disable-hot-restart", "--log-level", "error"]
    return ["envoy", "-c", target.write(f"{name}.json", config), *options]


def nginx_command(target: Target, name: str, config: str, program: str = "nginx") -> list[str]:
    return [program, "-p", ".", "-e", "stderr", "-c", target.write(f"{name}.conf", config)]


def origin_config(name: str, address: str, body: str = "ok") -> str:
    return _NGINX.format(name=name, address=address, upstream="", action=f'return 200 "{body}";')


def nginx_origin(target: Target, name: str, body: str = "ok") -> Service:
    """nginx answering by itself on the first worker, with `body`, which may name variables."""
    address = target.reserve_address(Place(0))
    config = origin_config(name, address, body)
    pid = target.start(name, nginx_command(target, name, config), address, Place(0))
    return Service(f"http://{address}", {"proxy": [pid]})


def nginx_page(target: Target, name: str, size: int) -> Service:
    """Like `nginx_origin`, with `size` bytes. A word of nginx's configuration holds under 4 KiB."""
    address, (parts, rest) = target.reserve_address(Place(0)), divmod(size, 2048)
    config = origin_config(name, address, "x" * rest + "${part}" * parts)
    config = config.replace("http {", f"http {{ geo $part {{ default {'x' * 2048}; }}", 1)
    pid = target.start(name, nginx_command(target, name, config), address, Place(0))
    return Service(f"http://{address}", {"proxy": [pid]})


def behind_nginx(target: Target, name: str, service: Service, workers: int = 1) -> Service:
    """Several workers are processes that the kernel deals connections to."""
    address, pids = target.reserve_address(target.ingress), []
    for own in [name, *(f"{name}.{number}" for number in range(2, workers + 1))]:
        config = proxy_config(own, address + " reuseport" * (workers > 1), service.address)
        pids.append(target.start(own, nginx_command(target, own, config), address, target.ingress))
    return service.behind(Service(f"http://{address}", {"proxy": pids}))


def behind_haproxy(target: Target, name: str, service: Service) -> Service:
    address = target.reserve_address(target.ingress)
    command = haproxy_command(target, name, {address: service.address})
    pid = target.start(name, command, address, target.ingress)
    return service.behind(Service(f"http://{address}", {"proxy": [pid]}))


def memcached(
    target: Target, name: str = "memcached", place: Place | None = None, prefix: Sequence[str] = ()
) -> str:
    """With one thread. Returns its address, which is the same for TCP and for UDP."""
    address = target.reserve_address(place)
    host, _, port = address.rpartition(":")
    # It ignores the user unless it is root, and then refuses to start without one.
    command = ["memcached", "-u", "root", "-t", "1", "-l", host, "-p", port, "-U", port]
    target.start(name, [*prefix, *command], address, place)
    return address
