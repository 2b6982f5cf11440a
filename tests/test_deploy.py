"""The Helm chart, against Helm and a real Kubernetes API server, and its node script against a real cluster."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

import testbed
from support import ROOT, eventually
from support.node import PROGRAMS

pytestmark = pytest.mark.long

CHART = ROOT / "deploy/helm/aenv"
EXAMPLES = ROOT / "deploy/examples"
SCRIPT = CHART / "files/node.sh"
# For each container, the commands that read its variables.
READERS = {
    "gateway": [["aenv-gateway"]],
    "scheduler": [["aenv-scheduler"]],
    "setup": [["aenv-server", "setup"], ["aenv"]],
    "node": [["aenv-server"], ["aenv"]],
}


def tool(name):
    found = shutil.which(name, path=f"{ROOT}/target/tools/{name}/bin:{os.environ['PATH']}")
    return found or pytest.skip(f"{name} is missing; `make test-deploy` installs it")


def run(*command, env=None, stdin="", check=True):
    done = subprocess.run(command, env=env, input=stdin, capture_output=True, text=True, check=False)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def help_names(*commands):
    texts = (run(PROGRAMS / program, *rest, "--help").stdout for program, *rest in commands)
    return set(re.findall(r"AENV_\w+", "".join(texts)))


class Kubernetes:
    """An API server with no kubelet and no controllers. Its clients see no configuration but its own."""

    def __init__(self, bed):
        token, part = secrets.token_hex(16), bed.add("kube-apiserver", 6443)
        folder, tokens, key = part.folder, part.folder / "tokens", part.folder / "accounts.key"
        tokens.write_text(f"{token},admin,1,system:masters\n")
        run(tool("openssl"), "genrsa", "-out", key, "2048")
        flags = {
            "etcd-servers": bed.etcd.url,
            "bind-address": part.address,
            "advertise-address": part.address,
            "endpoint-reconciler-type": "none",
            "cert-dir": folder,
            "token-auth-file": tokens,
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
            "allow-privileged": "true",
        }
        part.command = [tool("kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())]
        part.start()
        server = {
            "server": f"https://{part.address}:6443",
            "certificate-authority": f"{folder}/apiserver.crt",
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        self.env = {"HOME": str(folder), "KUBECONFIG": str(folder / "config")}
        eventually(lambda: self.kubectl("get", "--raw=/readyz", check=False).returncode == 0, "it is ready")

    def kubectl(self, *arguments, **options):
        return run(tool("kubectl"), *arguments, env=self.env, **options)

    def helm(self, *arguments):
        return run(tool("helm"), *arguments, env=self.env).stdout


class Release:
    def __init__(self, kubernetes, example):
        self.kubernetes, self.namespace = kubernetes, example
        self.arguments = ["aenv", CHART, "--namespace", example, "--values", EXAMPLES / f"{example}.yaml"]
        self.kubectl("create", "namespace", example)
        # A controller would make it.
        self.kubectl("create", "serviceaccount", "default")
        kubernetes.helm("install", *self.arguments)
        workloads = self.get("deployments,daemonsets")
        self.pods = {it["metadata"]["name"].removeprefix("aenv-"): it["spec"]["template"] for it in workloads}
        specs = [pod["spec"] for pod in self.pods.values()]
        self.containers = {
            it["name"]: it for spec in specs for it in spec["containers"] + spec.get("initContainers", [])
        }

    def kubectl(self, *arguments, **options):
        return self.kubernetes.kubectl("--namespace", self.namespace, *arguments, **options)

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json").stdout)["items"]

    def try_pod(self, part):
        pod = self.pods[part] | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"] = pod["metadata"] | {"name": part}
        return self.kubectl("create", "--dry-run=server", "--filename=-", stdin=json.dumps(pod), check=False)


@pytest.fixture(scope="module")
def kubernetes():
    for name in ["helm", "kubectl", "kube-apiserver", "etcd"]:
        tool(name)
    with testbed.testbed(PROGRAMS, apart=False) as bed:
        bed.start_etcd()
        yield Kubernetes(bed)


@pytest.fixture(scope="module", params=["least", "everything"])
def release(kubernetes, request):
    return Release(kubernetes, request.param)


@pytest.mark.parametrize("example", ["least", "everything"])
def test_helm_lints_it(example):
    linted = run(tool("helm"), "lint", "--strict", CHART, "--values", EXAMPLES / f"{example}.yaml")
    assert "0 chart(s) failed" in linted.stdout


def test_missing_values_are_named():
    refused = run(tool("helm"), "template", CHART, check=False)
    assert refused.returncode
    assert all(re.search(rf"\b{it}\b", refused.stderr) for it in ["repository", "domain", "urls", "url"])


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("gatway.replicas=3", "gatway"),
        ("node.settings.AENV_CASH_SIZE=1GiB", "AENV_CASH_SIZE"),
        ("node.settings.AENV_STORE=s3://other", "AENV_STORE"),
        ("store.url=file:///store", "s3://"),
        ("store.accessKeyId=id", "secretAccessKey"),
        ("domain=https://sandboxes.example", "domain"),
        ("secrets.existingSecret=", "give secrets.existingSecret, or both"),
        ("secrets.apiKey=key", "but not both"),
        ("secrets.existingSecret=,secrets.apiKey=key,secrets.clusterSecret=short", "clusterSecret"),
        ("metrics.podMonitor.enabled=true", "needs metrics.enabled"),
        ("etcd.caSecret=ca", "must be https"),
        ("etcd.clientSecret=client", "needs etcd.caSecret"),
    ],
)
def test_a_bad_value_is_named(setting, cause):
    values = ["--values", EXAMPLES / "least.yaml", "--set", setting]
    refused = run(tool("helm"), "template", CHART, *values, check=False)
    assert refused.returncode and cause in refused.stderr, refused.stderr


def test_the_api_server_knows_every_field(release):
    manifests = release.kubernetes.helm("template", *release.arguments)
    flags = ["--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    assert "daemonset.apps/aenv-node" in release.kubectl("apply", *flags, stdin=manifests).stdout
    misspelt = manifests.replace("minReadySeconds", "minReadySecond")
    assert "minReadySecond" in release.kubectl("apply", *flags, stdin=misspelt, check=False).stderr


def test_only_a_node_needs_privileges(release):
    assert [release.try_pod(part).stderr for part in release.pods] == [""] * 3
    label = ["label", "namespace", release.namespace]
    release.kubectl(*label, "pod-security.kubernetes.io/enforce=restricted")
    try:
        eventually(lambda: "violates PodSecurity" in release.try_pod("node").stderr, "a node is refused")
        assert [release.try_pod(part).stderr for part in ["gateway", "scheduler"]] == [""] * 2
    finally:
        release.kubectl(*label, "pod-security.kubernetes.io/enforce-")


def test_every_variable_is_one_that_its_program_names(release):
    assert set(release.containers) == set(READERS)
    for name, container in release.containers.items():
        variables = {it["name"] for it in container["env"] if it["name"].startswith("AENV_")}
        assert variables and not variables - help_names(*READERS[name]), name


def test_the_chart_fits_this_version_of_the_server():
    schema = json.loads((CHART / "values.schema.json").read_text())
    settings = schema["properties"]["node"]["properties"]["settings"]["properties"]
    assert not set(settings) - help_names(["aenv-server", "setup"])
    version = run(PROGRAMS / "aenv-server", "--version").stdout.split()[1]
    assert f'appVersion: "{version}"' in (CHART / "Chart.yaml").read_text()


def test_what_is_referred_to_is_there(release):
    made = {it["metadata"]["name"]: it["data"] for it in release.get("secrets")}
    for container in release.containers.values():
        mounts = {it["mountPath"] for it in container.get("volumeMounts", [])}
        for variable in container["env"]:
            if variable.get("value", "").startswith("/etc/"):
                assert os.path.dirname(variable["value"]) in mounts
            source = variable.get("valueFrom", {}).get("secretKeyRef")
            # The other is the user's own.
            if source and source["name"] != "aenv-keys":
                assert source["key"] in made[source["name"]]
    for service in release.get("services"):
        selector = service["spec"]["selector"].items()
        [pod] = [it for it in release.pods.values() if selector <= it["metadata"]["labels"].items()]
        ports = {it["name"] for it in pod["spec"]["containers"][0]["ports"]}
        assert {it["targetPort"] for it in service["spec"]["ports"]} <= ports
    [scripts] = release.get("configmaps")
    assert scripts["data"]["node.sh"] == SCRIPT.read_text()


def test_a_change_to_the_gateways_replaces_no_node(release):
    release.kubernetes.helm("upgrade", *release.arguments, "--set", "gateway.replicas=5")
    generations = {
        it["metadata"]["name"]: it["metadata"]["generation"] for it in release.get("deployments,daemonsets")
    }
    assert generations == {"aenv-gateway": 2, "aenv-scheduler": 1, "aenv-node": 1}


class Pod:
    """A node under the chart's script, which is the first process of new PID and mount namespaces."""

    def __init__(self, bed, name):
        self.bed, self.part = bed, bed.add(name, 8001)
        address = self.part.address
        self.part.env = bed.env | {
            "API_ADDR": f"{address}:8000",
            "AENV_CLUSTER_ADDR": f"{address}:8001",
            "AENV_PEER_ADDR": f"{address}:8002",
            "AENV_ADVERTISE": address,
            "AENV_HOME": f"{self.part.folder}/home",
            "AENV_NODE_NAME": name,
            "AENV_URL": bed.gateways[0].url,
        }
        self.part.command = ["unshare", "--pid", "--mount-proc", "--kill-child", "bash", str(SCRIPT), "run"]
        bed.stack.callback(run, PROGRAMS / "aenv-server", "reset", env=self.part.env)
        bed.stack.callback(self.end)

    def start(self):
        self.part.start()
        [self.first] = children(self.part.process.pid)
        eventually(lambda: self.script("ready").returncode == 0, "the pod is ready")
        eventually(lambda: self.state() in {"ready", "draining"}, "it has joined")

    def script(self, *arguments):
        enter = ["nsenter", f"--target={self.first}", "--pid", "--mount"]
        return run(*enter, "bash", SCRIPT, *arguments, env=self.part.env, check=False)

    def end(self):
        if self.part.process and self.part.process.poll() is None:
            for first in children(self.part.process.pid):
                os.kill(first, signal.SIGTERM)
            assert self.part.process.wait(testbed.PATIENCE_SECONDS) == 0

    def delete(self):
        """As the kubelet would. Returns what the hook said."""
        hook = self.script("stop", "600", "600")
        assert "not paused: 0" in hook.stdout and "Nothing of" in hook.stdout, hook.stdout + hook.stderr
        assert not self.processes("aenv-server")
        self.end()
        # With no node left to check the key, a gateway lists none.
        eventually(lambda: self.state() in {"away", None}, "its lease has run out")
        return hook.stderr

    def state(self):
        return self.bed.described().get(self.part.name, {}).get("state")

    def processes(self, name):
        """The first process's children, with those that it has inherited and those that it has not reaped."""
        found = []
        for pid in children(self.first):
            with suppress(OSError):
                found += [pid] * (Path(f"/proc/{pid}/comm").read_text().strip() == name)
        return found


def children(pid):
    return [int(it) for it in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.fixture
def pods():
    """Two nodes that hold no sandboxes: their QEMU tells its version, and starts no VM."""
    qemu, *_ = map(tool, ["qemu-system-x86_64", "etcd", "jq"])
    settings = {"AENV_VMM": "qemu", "AENV_FRONT_END": "fuse", "AENV_LEASE_SECONDS": "5"}
    with testbed.testbed(PROGRAMS, apart=False, **settings) as bed:
        (bed.folder / "store").mkdir()
        wrapper = bed.folder / "qemu-system-x86_64"
        wrapper.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec {qemu} --version\n')
        wrapper.chmod(0o755)
        bed.env["PATH"] = f"{bed.folder}:{PROGRAMS}:{bed.env['PATH']}"
        bed.start_etcd()
        bed.start_schedulers(1)
        bed.start_gateway()
        pods = [Pod(bed, name) for name in ["one", "two"]]
        for pod in pods:
            pod.start()
        yield pods


def test_a_new_pod_ends_the_drain_of_the_last_but_not_an_operators(pods):
    pod, _ = pods
    assert "not drained" not in pod.delete()
    assert "this node is being drained" in pod.part.log.read_text()
    pod.start()
    assert pod.state() == "ready"

    run(PROGRAMS / "aenv", "node", "drain", "one", env=pod.part.env)
    assert "not drained" not in pod.delete()
    pod.start()
    assert pod.state() == "draining"


def test_a_pod_shuts_down_with_nowhere_to_move_and_with_no_gateway(pods):
    one, two = pods
    one.delete()
    assert "nothing can move" in two.delete()
    two.start()
    two.bed.gateways[0].kill()
    hook = two.script("stop", "600", "600")
    assert "not drained" in hook.stderr and "Nothing of" in hook.stdout


def test_a_pods_hook_succeeds(pods):
    hook = pods[0].script("stop", "600", "600")
    assert hook.returncode == 0, hook.stderr


def test_a_pod_outlives_its_server_and_reaps_orphans(pods):
    pod, _ = pods
    [server] = pod.processes("aenv-server")
    os.kill(server, signal.SIGKILL)
    eventually(lambda: pod.processes("aenv-server") not in ([], [server]), "another server runs")
    eventually(lambda: pod.part.log.read_text().count("listening on http://") == 2, "it serves")
    [blockd] = pod.processes("aenv-blockd")
    os.kill(blockd, signal.SIGKILL)
    eventually(lambda: not Path(f"/proc/{blockd}").exists(), "blockd is reaped")

    # With no hook, the signal alone shuts it down.
    pod.end()
    assert "Nothing of" in pod.part.log.read_text()
