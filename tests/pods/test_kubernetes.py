"""HeteroK8s on one real cluster: a host, its DPU, which the last test switches off, and a host
without one.
"""

import fcntl
import json
import os
import secrets
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import tomli_w

import istio
from harness import offpath
from offpath import installation
from offpath.base.errors import OffpathError
from offpath.kubernetes.cluster import EXTENDED, Cluster
from offpath.kubernetes.control import PODS, is_ready
from offpath.provision.kubernetes import images
from pods import FILES, IMAGE, OURS, WITNESS, Pods, annotation, containers, meshed, ordered, plain

pytestmark = [pytest.mark.root, pytest.mark.lambdas, pytest.mark.timeout(400)]

HOST, DPU = NODES = ["a", "a-dpu"]
PLAIN_HOST = "b"
X86_ONLY, MULTI_ARCH = "localhost/x86:1", "localhost/both:1"
SETTINGS = ["vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops", "net/ipv4/ip_forward"]
#: A kind of resource.
HOST_ONLY = "offpath.test/widget"
IN_USE = "Address already in use"


def machine_settings():
    return {name: Path("/proc/sys", name).read_text() for name in SETTINGS}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    before = machine_settings()
    with Cluster(tmp_path_factory.mktemp("cluster"), [*NODES, PLAIN_HOST]) as cluster:
        cluster.boot()
        programs = ["haproxy", "offpath-boutique"]
        cluster.registry.push(images.offpath(["amd64"], IMAGE, programs))
        cluster.registry.push(images.idle(X86_ONLY))
        cluster.registry.push(images.idle(MULTI_ARCH, ["amd64", "arm64"]))
        cluster.bare_rules = {node: Pods(cluster).rules(node) for node in cluster.nodes}
        cluster.join()
        cluster.install()
        cluster.api.call("POST", "/api/v1/namespaces/default/configmaps", FILES)
        status = {"status": {"capacity": {HOST_ONLY: "2"}}}
        cluster.api.call("PATCH", f"/api/v1/nodes/{HOST}/status", status)
        yield cluster
    assert machine_settings() == before
    assert not list(Path("/sys/fs/cgroup").glob(f"**/offpath-{os.getpid()}-*"))


@pytest.fixture(scope="module")
def pods(cluster):
    pods = Pods(cluster)
    pods.deploy(meshed("web"))
    for node in NODES:
        pods.create(plain(f"on-{node}", nodeName=node))
    return pods


@pytest.fixture
def web(pods):
    """The two halves of a Deployment's pod."""
    host = pods.await_("web")
    [half] = pods.halves(host)
    return host, half


def assert_intercepted(pods, pod):
    response, body = pods.fetch(pod, port=4321)
    assert (body, response.getheader("x-inbound")) == (b"the app", f"{pod['status']['podIP']}:4321")
    other = pods.await_(f"on-{HOST}")["status"]["podIP"]
    answer = pods.wget(pod, f"http://{other}:8080/")
    assert f"x-outbound: {other}:8080" in answer
    assert "the app" in answer


def assert_no_stray_rule(pods, nodes=NODES):
    """Each daemon has just the pairs of the pods on its node, and the nodes are as they began."""
    for node in nodes:

        def agree(node=node):
            here = [pod for pod in pods.api.pods() if pod["spec"].get("nodeName") == node]
            living = [pod for pod in here if pod["status"]["phase"] != "Succeeded"]
            pairs = pods.pairs(node)
            return pairs is not None and {*pairs} == {annotation(it, "pair") for it in living} - {
                None
            }

        pods.cluster.await_(f"{node} has no stray pair", agree)
        assert pods.rules(node) == pods.cluster.bare_rules[node]


def await_gone(pods, pod):
    def is_gone():
        return annotation(pod, "pair") not in [annotation(it, "pair") for it in pods.api.pods()]

    pods.cluster.await_("both halves are gone", is_gone)


def test_app_and_sidecar_talk_over_localhost_from_two_nodes(pods, web):
    host, half = web
    assert (host["spec"]["nodeName"], containers(host)) == (HOST, ["app"])
    assert (half["spec"]["nodeName"], containers(half)) == (DPU, ["proxy"])
    known_as = f"{host['metadata']['name']} at {host['status']['podIP']} on {DPU}"
    assert known_as in pods.wget(host, "http://127.0.0.1:15000/")
    assert "the app" in pods.wget(half, "http://127.0.0.1:8080/")


def test_interception_keeps_the_original_destination(pods, web):
    assert_intercepted(pods, web[0])


@pytest.mark.parametrize("node", NODES)
def test_other_pods_see_neither(pods, web, node):
    other, neighbour = (pods.await_(f"on-{it}") for it in sorted(NODES, key=node.__ne__))
    assert "refused" in pods.wget(other, "http://127.0.0.1:15000/")
    assert pods.listen(other, 15006) == ""
    answer = pods.wget(other, f"http://{neighbour['status']['podIP']}:8080/")
    assert "the app" in answer
    assert "x-outbound" not in answer


def test_a_port_taken_on_one_side_is_refused_on_the_other(pods, web):
    host, half = web
    assert IN_USE in pods.listen(host, 15006)
    assert IN_USE in pods.listen(half, 8080)


def test_the_pod_is_ready_only_while_its_sidecar_is(pods, web):
    pods.wget(web[0], "http://127.0.0.1:15000/sick/yes")
    sick = pods.await_("web", "not ready", lambda pod: not is_ready(pod))
    assert sick["status"]["containerStatuses"][0]["ready"]
    pods.wget(web[0], "http://127.0.0.1:15000/sick/no")
    assert pods.await_("web")["metadata"]["uid"] == web[0]["metadata"]["uid"]


def test_a_deleted_sidecar_comes_back_beside_the_same_app(cluster, pods, web):
    host, half = web
    pods.delete(half)
    cluster.await_(
        "it has a new half",
        lambda: any(
            it["metadata"]["uid"] != half["metadata"]["uid"] and is_ready(it)
            for it in pods.halves(host)
        ),
    )
    assert pods.await_("web")["metadata"]["uid"] == host["metadata"]["uid"]
    assert_intercepted(pods, host)


def test_restarting_every_daemon_changes_nothing(cluster, pods, web):
    host, pair = web[0], annotation(web[0], "pair")

    def rules():
        return {node: pods.rules(node, pods.pairs(node)[pair]["netns"]) for node in NODES}

    before, old = rules(), cluster.api.pods("offpath")
    assert all(any("offpath" in line for line in own) for own in before.values())
    cluster.api.call("DELETE", "/api/v1/namespaces/offpath/pods")

    def are_back():
        new = [
            it for it in cluster.api.pods("offpath") if "deletionTimestamp" not in it["metadata"]
        ]
        return sum(map(is_ready, new)) == len(old)

    cluster.await_("they are back", are_back)
    cluster.await_webhook()
    cluster.await_(
        "they are joined", lambda: all(pods.pairs(it)[pair]["state"] == "joined" for it in NODES)
    )
    cluster.await_("the rules are as before", lambda: rules() == before)
    assert pods.await_("web")["metadata"]["uid"] == host["metadata"]["uid"]
    assert_intercepted(pods, host)
    assert pods.listen(host, 9001) == ""
    cluster.await_("the port is known", lambda: "tcp/9001" in pods.pairs(DPU)[pair]["remote"])
    assert IN_USE in pods.listen(web[1], 9001)
    assert_no_stray_rule(pods)


def test_deleting_a_pod_ends_both_halves_and_so_does_its_own_end(cluster, pods):
    job = meshed("job", restartPolicy="Never", annotations={"intercept": None})
    app, proxy = job["spec"]["containers"]
    until_proxied = "until busybox wget -qO- http://127.0.0.1:15000/; do busybox sleep 0.2; done"
    app["command"] = ["busybox", "sh", "-c", until_proxied]
    job["spec"] |= {"containers": [app], "initContainers": [proxy | {"restartPolicy": "Always"}]}
    job, brief = pods.create(job), pods.create(meshed("brief"))
    pods.await_("brief")
    assert len(pods.halves(brief)) == 1
    pods.delete(brief)
    await_gone(pods, brief)
    pods.await_("job", "done", lambda pod: pod["status"]["phase"] == "Succeeded")
    cluster.await_("the job's sidecar is gone", lambda: not pods.halves(job))
    assert_no_stray_rule(pods)


def test_containers_start_and_stop_in_order_and_a_sidecar_sees_the_pod_s_own_fields(cluster, pods):
    job = pods.create(ordered("ordered"))
    pods.await_("ordered")
    [half] = pods.halves(job)

    def read(name):
        return pods.attempt(half, "busybox", "cat", f"/info/{name}", container="side").stdout

    assert (read("name"), read("labels")) == ("ordered", 'app="ordered"')
    cluster.api.call("PATCH", f"{PODS}/ordered", {"metadata": {"labels": {"version": "2"}}})
    cluster.await_("it sees the new label", lambda: read("labels").endswith('\nversion="2"'))
    # Each container has ended at once if one before it was not there yet.
    job, [half] = pods.await_("ordered"), pods.halves(job)
    lists = ["initContainerStatuses", "containerStatuses"]
    statuses = [it for pod in (job, half) for name in lists for it in pod["status"][name]]
    assert not any(it["restartCount"] for it in statuses)

    last_words = pods.await_(f"on-{HOST}")["status"]["podIP"]
    pods.attempt(job, "busybox", "sh", "-c", f"echo {last_words} >/dev/shm/witness")
    assert pods.attempt(pods.await_(f"on-{HOST}"), "busybox", "sh", "-c", WITNESS).returncode == 0
    pods.delete(job)
    await_gone(pods, job)
    heard = pods.attempt(pods.await_(f"on-{HOST}"), "busybox", "cat", "/dev/shm/heard").stdout
    assert heard == "the app"


@pytest.mark.full
def test_a_pod_as_istio_injects_it_passes_its_probes_and_serves_through_envoy(cluster, pods):
    cluster.registry.push(images.offpath(["amd64"], istio.IMAGE, [installation.program("envoy")]))
    cluster.api.call("POST", "/api/v1/namespaces/default/configmaps", istio.BOOTSTRAP)
    pods.create(istio.injected(plain("meshed")))
    pod = pods.await_("meshed")
    [half] = pods.halves(pod)
    assert (half["spec"]["nodeName"], half["spec"]["initContainers"][0]["name"]) == (
        DPU,
        "istio-proxy",
    )
    response, body = pods.fetch(pod)
    assert (body, response.getheader("x-listener")) == (b"the app", "inbound")
    assert b"envoy_http_downstream_rq_total" in pods.fetch(pod, 15090, "/stats/prometheus")[1]
    answer = pods.wget(pod, f"http://{pods.await_(f'on-{HOST}')['status']['podIP']}:8080/")
    assert "x-listener: outbound" in answer
    assert "the app" in answer
    labels = pods.attempt(half, "busybox", "cat", "/etc/istio/pod/labels", container="istio-proxy")
    assert 'service.istio.io/canonical-name="meshed"' in labels.stdout
    pods.delete(pod)
    await_gone(pods, pod)


def test_a_pod_too_large_for_the_dpu_is_left_whole(cluster, pods):
    allocatable = cluster.api.call("GET", f"/api/v1/nodes/{DPU}")["status"]["allocatable"]
    greedy = {"resources": {"requests": {"cpu": allocatable["cpu"]}}}
    pod = pods.create(meshed("greedy", greedy), dry=True)
    assert containers(pod) == ["app", "proxy"]
    assert annotation(pod, "fallback") == f"{DPU} is full"
    pod = pods.create(meshed("lonely", nodeName=PLAIN_HOST), dry=True)
    assert annotation(pod, "fallback") == f"{PLAIN_HOST} has no DPU"


def test_a_half_that_the_scheduler_turns_away_falls_back(cluster, pods):
    # The webhook counts nothing but CPU, memory and pods.
    choosy = {"resources": {"limits": {HOST_ONLY: "1"}}}
    bare = pods.create(meshed("bare", choosy))
    assert containers(bare) == ["app"]
    pods.deploy(meshed("owned", choosy))
    for name in ("bare", "owned"):
        pod = pods.await_whole(name)
        assert (pod["spec"]["nodeName"], containers(pod)) == (HOST, ["app", "proxy"])
        assert annotation(pod, "fallback").startswith(f"{DPU} is full or closed")
    assert pods.of("bare")[0]["metadata"]["name"] == "bare"
    await_gone(pods, bare)
    assert_no_stray_rule(pods)


def test_an_x86_only_image_is_refused_for_an_arm64_dpu(cluster, pods):
    # A kubelet insists on its true architecture, so this pair has none.
    labels = {
        "c": {"rack": "c"},
        "c-dpu": {"offpath/dpu": "bluefield2", "kubernetes.io/arch": "arm64"},
    }

    def answer(image, **spec):
        try:
            return pods.create(meshed("early", {"image": image}, **spec), dry=True)
        except OffpathError as error:
            return str(error)

    with ExitStack() as cleanup:
        for name, own in labels.items():
            node = {"metadata": {"name": name, "labels": own}, "spec": {"unschedulable": True}}
            cluster.api.call("POST", "/api/v1/nodes", node)
            cleanup.callback(cluster.api.call, "DELETE", f"/api/v1/nodes/{name}")
        cause = f"the image {X86_ONLY} of container `proxy` is only for amd64, but the DPU is arm64"
        cluster.await_("it is refused", lambda: cause in answer(X86_ONLY, nodeName="c"))
        assert cause in answer(X86_ONLY, nodeSelector={"rack": "c"})
        for image in (MULTI_ARCH, "localhost/unknown:1"):
            assert annotation(answer(image, nodeName="c"), "fallback") == "c-dpu is down"
        free = answer(X86_ONLY)
        assert containers(free) == ["app"]
        assert json.dumps(
            {"key": "kubernetes.io/hostname", "operator": "In", "values": [HOST]}
        ) in json.dumps(free)


def sharing_scratch():
    pod = meshed("bad")
    pod["spec"]["volumes"] = [{"name": "files", "emptyDir": {}}]
    return pod


@pytest.mark.parametrize(
    ("pod", "cause"),
    [
        (meshed("bad", annotations={"dpu-containers": "envoy"}), "has only app, proxy"),
        (meshed("bad", annotations={"dpu-containers": " "}), "is empty"),
        (meshed("bad", annotations={"dpu-containers": "app,proxy"}), "no container on the host"),
        (meshed("bad", annotations={"dpu-containers": None}), "is for a split pod"),
        (meshed("bad", annotations={"intercept": "inbound=15006"}), "outbound is missing"),
        (meshed("bad", annotations={"pair": "another"}), "only HeteroK8s may set"),
        (meshed("bad", hostNetwork=True), "with hostNetwork cannot be split"),
        (meshed("bad", nodeName=DPU), "name its host"),
        (sharing_scratch(), "mount the volume `files`"),
    ],
)
def test_a_pod_that_cannot_be_split_is_refused(pods, pod, cause):
    with pytest.raises(OffpathError, match=cause):
        pods.create(pod, dry=True)


def test_a_running_pod_cannot_be_paired_anew_but_can_be_annotated(cluster, pods, web):
    pair = {"metadata": {"annotations": {OURS + "pair": annotation(web[0], "pair")}}}
    for path in (f"on-{DPU}", f"on-{DPU}/status"):
        with pytest.raises(OffpathError, match="is fixed when a pod is created"):
            cluster.api.call("PATCH", f"{PODS}/{path}", pair)
    note = {"metadata": {"annotations": {"note": "kept"}}}
    cluster.api.call("PATCH", f"{PODS}/{web[0]['metadata']['name']}", note)


@pytest.mark.parametrize("account", ["controller", "webhook", "extender"])
def test_accounts_have_only_the_rights_that_they_use(cluster, account):
    def may(verb, resource, subresource=""):
        wanted = {"verb": verb, "resource": resource, "subresource": subresource}
        spec = {
            "user": f"system:serviceaccount:offpath:offpath-{account}",
            "resourceAttributes": wanted,
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return cluster.api.call("POST", path, {"spec": spec})["status"]["allowed"]

    assert may("watch", "nodes")
    assert may("create", "pods") == (account == "controller")
    assert not any(
        [
            may("get", "secrets"),
            may("patch", "nodes"),
            may("patch", "pods"),
            may("create", "pods", "exec"),
        ]
    )


def test_the_extender_on_the_dpu_prefers_a_template_and_then_an_image(cluster, pods):
    def sleeper(name, image, **spec):
        pod = plain(name, tolerations=[{"operator": "Exists"}], **spec)
        pod["spec"]["containers"] = [{"name": "app", "image": image}]
        return pod

    def scores(image):
        question = json.dumps(
            {"Pod": pods.create(sleeper("any", image), dry=True), "NodeNames": NODES}
        )
        address = (cluster.nodes[DPU].address, 7410)
        answer = cluster.network.request(address, "POST", "/prioritize", question.encode())[1]
        return [it["Score"] for it in json.loads(answer)]

    def placed(name, image):
        pods.create(sleeper(name, image, schedulerName=EXTENDED))
        return pods.await_(name, "placed", lambda pod: "nodeName" in pod["spec"])["spec"][
            "nodeName"
        ]

    assert scores(X86_ONLY) == scores(MULTI_ARCH) == [0, 0]
    template = sleeper("template", MULTI_ARCH, nodeName=HOST)
    template["metadata"]["labels"][OURS + "template"] = "true"
    for pod in (
        template,
        sleeper("x86", X86_ONLY, nodeName=DPU),
        sleeper("both", MULTI_ARCH, nodeName=DPU),
    ):
        pods.create(pod)
    cluster.await_("it knows", lambda: [scores(X86_ONLY), scores(MULTI_ARCH)] == [[0, 7], [10, 7]])
    # The stock scheduler sees no difference between the two, as their images are small.
    assert [placed("by-image", X86_ONLY), placed("by-template", MULTI_ARCH)] == [DPU, HOST]


@pytest.mark.full
def test_containerd_imports_the_multi_arch_archive(cluster, tmp_path):
    name, file = "localhost/imported:1", tmp_path / "image.tar"
    done = offpath("kubernetes", "image", "--name", name, "-o", file)
    assert (done.returncode, done.stdout) == (0, f"{name}\n"), done.stderr
    cluster.nodes[HOST].ctr("images", "import", "--all-platforms", "--no-unpack", str(file))
    [row] = [
        it for it in cluster.nodes[HOST].ctr("images", "list").splitlines() if it.startswith(name)
    ]
    assert "linux/amd64,linux/arm64" in row


@pytest.fixture
def window(cluster):
    """A sealed memfd in place of a devdax device, at one path on the host and its DPU."""
    with ExitStack() as cleanup:
        memory = os.memfd_create("window", os.MFD_ALLOW_SEALING)
        cleanup.callback(os.close, memory)
        os.ftruncate(memory, 80 << 20)
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [memory]}
        for node in NODES:
            hold = ["sh", "-c", "ln -sfn /proc/$$/fd /run/windows && echo && exec cat"]
            holder = subprocess.Popen([*cluster.nodes[node].enter, *hold], **options)
            assert cleanup.enter_context(holder).stdout.readline()
        yield f"/run/windows/{memory}"


@pytest.mark.parametrize("restart", [False, pytest.param(True, marks=pytest.mark.full)])
def test_boutique_runs_as_pods_with_an_engine_on_the_dpu(cluster, pods, window, tmp_path, restart):
    def machine(name):
        address = cluster.nodes[name].address
        return {"address": address, "fabric": {"address": f"{address}/24"}}

    def own():
        return cluster.api.pods("offpath", "labelSelector=app.kubernetes.io/part-of=boutique")

    def visit(method, path, body=None, **headers):
        gateway = (cluster.nodes[HOST].address, 8080)
        return cluster.network.request(gateway, method, path, body, headers)

    def shops():
        cookie = f"shop_session-id={secrets.token_hex(8)}"
        with suppress(ConnectionError):
            visit("POST", "/cart", b"product_id=MUG&quantity=3", cookie=cookie)
            return b"You have 3 in your cart" in visit("GET", "/product/MUG", cookie=cookie)[1]
        return False

    dpu = machine(DPU) | {"model": "virtual", "windows": [window]}
    host = machine(HOST) | {"roles": ["worker", "ingress"], "dpu": dpu}
    inventory = tmp_path / "inventory.toml"
    inventory.write_text(tomli_w.dumps({"nodes": {HOST: host, PLAIN_HOST: machine(PLAIN_HOST)}}))
    manifest = installation.example("boutique")
    done = offpath("kubernetes", "app", manifest, "--inventory", inventory, "--image", IMAGE)
    assert done.returncode == 0, done.stderr
    pods.apply(done.stdout)
    try:
        cluster.await_("the shop is ready", lambda: sum(map(is_ready, own())) == 13)
        placed = {
            (it["metadata"]["labels"]["app.kubernetes.io/name"], it["spec"]["nodeName"])
            for it in own()
        }
        daemons = {
            ("boutique-agent", HOST),
            ("boutique-engine", DPU),
            ("boutique-worker", PLAIN_HOST),
        }
        assert {*daemons, ("boutique-frontend", HOST), ("boutique-cart", PLAIN_HOST)} < placed
        cluster.await_("it serves", shops)
        if not restart:
            return
        [worker] = [it for it in own() if it["metadata"]["name"].startswith("boutique-worker")]
        cluster.api.call("DELETE", f"/api/v1/namespaces/offpath/pods/{worker['metadata']['name']}")
        cluster.await_("it is replaced", lambda: worker["metadata"]["uid"] not in json.dumps(own()))
        cluster.await_("its functions have attached again", shops)
    finally:
        pods.apply(done.stdout, "delete")
        cluster.await_("the shop is gone", lambda: not own())


def test_losing_the_dpu_moves_the_sidecar_to_the_host_until_it_is_back(cluster, pods, web):
    cluster.nodes[DPU].power_off()
    pod = pods.await_whole("web")
    assert containers(pod) == ["app", "proxy"]
    assert annotation(pod, "fallback") == f"{DPU} is down"
    assert_intercepted(pods, pod)
    await_gone(pods, web[0])
    assert_no_stray_rule(pods, [HOST, PLAIN_HOST])
    assert annotation(pods.create(meshed("later"), dry=True), "fallback") == f"{DPU} is down"

    cluster.nodes[DPU].power_on()
    cluster.nodes[DPU].start_kubelet()
    cluster.await_(
        "it splits", lambda: containers(pods.create(meshed("later"), dry=True)) == ["app"]
    )
    cluster.await_("its daemon is back", lambda: pods.pairs(DPU) is not None)
    pods.create(meshed("later"))
    assert_intercepted(pods, pods.await_("later"))
    assert_no_stray_rule(pods)
