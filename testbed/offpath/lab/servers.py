"""nginx and HAProxy as baselines: one worker, no logs, and connections that are never closed."""

from offpath.targets import Service, Target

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


def _nginx(target: Target, name: str, upstream: str, action: str) -> Service:
    address = target.reserve_address()
    text = _NGINX.format(name=name, address=address, upstream=upstream, action=action)
    command = ["nginx", "-p", ".", "-e", "stderr", "-c", target.write(f"{name}.conf", text)]
    return Service(f"http://{address}", {"proxy": [target.start(name, command, address)]})


def nginx_origin(target: Target, name: str) -> Service:
    """nginx answering by itself, with `return 200`."""
    return _nginx(target, name, "", 'return 200 "ok";')


def behind_nginx(target: Target, name: str, service: Service) -> Service:
    return service.behind(_nginx(target, name, _UPSTREAM.format(address=service.address), _PROXY))


def behind_haproxy(target: Target, name: str, service: Service) -> Service:
    address = target.reserve_address()
    file = target.write(f"{name}.cfg", _HAPROXY.format(address=address, upstream=service.address))
    pid = target.start(name, ["haproxy", "-db", "-f", file], address)
    return service.behind(Service(f"http://{address}", {"proxy": [pid]}))
