"""nginx and HAProxy as baselines: no logs, and connections that are never closed."""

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
    mode http
    http-reuse always
    timeout connect 5s
    timeout client 1h
    timeout server 1h
listen front
    bind {address}
    server next {upstream}
"""


def proxy_config(name: str, listen: str, upstream: str) -> str:
    upstream = _UPSTREAM.format(address=upstream)
    return _NGINX.format(name=name, address=listen, upstream=upstream, action=_PROXY)


def nginx_command(target: Target, name: str, config: str, program: str = "nginx") -> list[str]:
    return [program, "-p", ".", "-e", "stderr", "-c", target.write(f"{name}.conf", config)]


def nginx_origin(
    target: Target, name: str, body: str = "ok", on_all_addresses: bool = False
) -> Service:
    """nginx answering by itself on the first worker, with `body`, which may name variables."""
    address = target.reserve_address(Place(0))
    listen = address.rpartition(":")[2] if on_all_addresses else address
    config = _NGINX.format(name=name, address=listen, upstream="", action=f'return 200 "{body}";')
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
    file = target.write(f"{name}.cfg", _HAPROXY.format(address=address, upstream=service.address))
    pid = target.start(name, ["haproxy", "-db", "-f", file], address, target.ingress)
    return service.behind(Service(f"http://{address}", {"proxy": [pid]}))
