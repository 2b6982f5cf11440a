"""Metrics, logs, and the commands that watch, on a small cluster that has done a little of everything."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess

import httpx
import pytest
from e2b import Sandbox

from support import MIB, PATIENT, ROOT, eventually, free_port
from support import cluster as clusters
from support.node import KEY

MONITORING = ROOT / "deploy/monitoring"
REQUEST = "rollout-7:step.3"


def promtool(*arguments, stdin=""):
    program = shutil.which("promtool") or pytest.skip("promtool is not installed")
    done = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def dashboard_queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    return [it.replace("$__rate_interval", "1m").replace("$node", ".+") for it in queries]


def samples(page):
    lines = (line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    return {series: float(value) for series, value in lines}


def lines_of(log):
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


@pytest.fixture(scope="module")
def cluster(fallback):
    ports = {it: free_port() for it in ["", "GATEWAY_", "SCHEDULER_"]}
    addresses = {f"AENV_{it}METRICS_ADDR": f"127.0.0.1:{port}" for it, port in ports.items()}
    with clusters.empty(False, **fallback, **addresses, AENV_LOG_FORMAT="json") as bed:
        bed.start_etcd()
        bed.start_schedulers(1)
        bed.start_gateway()
        bed.start_node()
        cluster = clusters.Cluster(bed)
        cluster.pages = [f"http://{it}/metrics" for it in addresses.values()]
        try:
            yield cluster.for_sdk()
        finally:
            cluster.print_logs()


@pytest.fixture(scope="module")
def story(cluster):
    """A sandbox that runs, a fork of it that is paused, another that was killed, and three snapshots."""
    order = {"templateID": "base", "timeout": 3600}
    made = cluster.http.post("/v2/sandboxes", json=order, headers={"X-Request-ID": REQUEST})
    assert made.raise_for_status().headers["X-Request-ID"] == REQUEST
    sandbox = Sandbox.connect(made.json()["sandboxID"], **PATIENT)

    def snapshot(sandbox_id, name):
        return cluster.run("aenv", "snapshot", "create", sandbox_id, "--name", name).stdout.strip()

    first = snapshot(sandbox.sandbox_id, "story-first")
    paused, killed = cluster.run("aenv", "fork", sandbox.sandbox_id, "--count", "2").stdout.split()
    sandbox.commands.run("head -c 3M /dev/urandom >added")
    snapshots = [first, snapshot(sandbox.sandbox_id, "story-large"), snapshot(paused, "story-small")]
    cluster.run("aenv", "delete", killed)
    cluster.run("aenv", "pause", paused, "--wait", "durable")
    yield sandbox, paused, snapshots
    cluster.run("aenv", "snapshot", "delete", *snapshots)
    cluster.clear()


def scrape(cluster):
    return [httpx.get(url, trust_env=False, timeout=900).raise_for_status().text for url in cluster.pages]


def test_the_alerts_fire_when_they_should_and_every_query_parses(tmp_path):
    promtool("check", "config", MONITORING / "prometheus.yaml")
    promtool("test", "rules", MONITORING / "alerts.test.yaml")
    alerts = re.findall(r"alert: (\w+)", (MONITORING / "alerts.yaml").read_text())
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", (MONITORING / "alerts.test.yaml").read_text()))
    rules = [{"record": f"query_{number}", "expr": it} for number, it in enumerate(dashboard_queries())]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules")


def test_promtool_finds_no_fault_in_any_page(cluster, story):
    for page in scrape(cluster):
        promtool("check", "metrics", stdin=page)


def test_all_that_the_dashboard_and_the_alerts_name_is_exported(cluster, story):
    exported = samples("".join(scrape(cluster)))
    text = "\n".join([*dashboard_queries(), (MONITORING / "alerts.yaml").read_text()])
    named = re.findall(r"\b(aenv_\w+)(?:{(.*?)})?", text)
    assert len(named) > 80
    for name, selector in named:
        series = [it for it in exported if it.split("{")[0] == name]
        assert series, name
        for label, operator, value in re.findall(r'(\w+)(=~?|!~|!=)"(.*?)"', selector):
            values = [found for it in series for found in re.findall(rf'[{{,]{label}="(.*?)"', it)]
            assert values or label == "instance", f"{name} has no {label}"
            # No call has failed here.
            if operator[0] == "=" and label not in {"instance", "status"}:
                assert any(re.fullmatch(value, it) for it in values), f"{name} has no {label}={value}"


def test_the_numbers_are_what_happened(cluster, story):
    def settled():
        found = samples("".join(scrape(cluster)))
        return not found["aenv_blockd_backlog_captures"] and found["aenv_scheduler_sandboxes"] == 2 and found

    found = eventually(settled, "all is durable and reported")
    exact = {
        'aenv_server_sandboxes{state="running"}': 1,
        'aenv_server_sandboxes{state="paused"}': 1,
        'aenv_server_sandboxes_ended_total{platform_fault="false",reason="killed"}': 1,
        'aenv_server_sandboxes_ended_total{platform_fault="true",reason="vmm_crash"}': 0,
        'aenv_server_stage_seconds_count{stage="guest"}': 3,
        'aenv_server_http_requests_total{method="POST",route="/sandboxes/{id}/snapshots",status="201"}': 3,
        'aenv_gateway_http_requests_total{method="POST",route="/sandboxes",status="201"}': 1,
        "aenv_server_vm_memory_configured_bytes": 1024 * MIB,
        "aenv_server_blockd_up": 1,
        "aenv_blockd_attachments": 1,
        "aenv_blockd_backlog_age_seconds": 0,
        'aenv_scheduler_nodes{state="ready"}': 1,
        "aenv_scheduler_etcd_up": 1,
        "aenv_gateway_etcd_up": 1,
    }
    assert {series: found.get(series) for series in exact} == exact
    assert (
        found["aenv_server_captured_seconds_count"] >= 5 and found["aenv_blockd_durable_seconds_count"] >= 4
    )
    assert MIB < found["aenv_server_vm_memory_bytes"] < 1024 * MIB
    assert found["aenv_blockd_store_stored_bytes_total"] > 3 * MIB
    assert not any(story[0].sandbox_id in series for series in found)


def test_on_the_api_metrics_need_the_key_and_their_own_port_serves_nothing_else(cluster, story):
    for part, own in [(cluster, "aenv_gateway_nodes"), (cluster.members[0], "aenv_blockd_cache_used_bytes")]:
        assert own in part.http.get("/metrics").text
        assert part.http.get("/metrics", headers={"X-API-Key": "wrong"}).status_code == 401
    for page in cluster.pages:
        other = httpx.get(page.replace("metrics", "sandboxes"), headers={"X-API-Key": KEY}, trust_env=False)
        assert other.status_code == 404


def test_one_id_finds_a_request_in_the_gateways_log_and_the_nodes(cluster, story):
    [node], sandbox_id = cluster.members, story[0].sandbox_id
    [through] = [it for it in lines_of(cluster.bed.gateways[0].log) if it.get("request") == REQUEST]
    [served] = [it for it in lines_of(node.log) if it.get("request") == REQUEST]
    assert (through["status"], served["status"], served["sandbox"]) == (201, 201, sandbox_id)
    its_own = {it["message"] for it in lines_of(node.log) if it.get("sandbox") == sandbox_id}
    assert {"started", "captured", "answered"} <= its_own
    for log in [node.home / "blockd/log", cluster.bed.schedulers[0].log]:
        assert all({"time", "level", "message"} <= set(line) for line in lines_of(log))

    for unfit in ['two words"', "x" * 129]:
        refused = cluster.http.delete(f"/sandboxes/{'a' * 20}", headers={"X-Request-ID": unfit})
        assert refused.status_code == 404 and re.fullmatch("[0-9a-f]{16}", refused.headers["X-Request-ID"])


@contextlib.contextmanager
def watching(cluster, *flags, stdout=subprocess.PIPE):
    command = [cluster.program("aenv"), "list", "--watch", "--interval=1", *flags]
    with subprocess.Popen(
        command, env=cluster.env, stdin=subprocess.DEVNULL, stdout=stdout, text=True
    ) as watch:
        try:
            yield watch.stdout
        finally:
            watch.kill()


def test_watching_shows_what_each_sandbox_uses(cluster, story):
    sandbox, paused, _ = story
    with watching(cluster, "--json") as lines:

        def measured():
            running, other = json.loads(lines.readline())["sandboxes"]
            assert (running["sandboxID"], other["sandboxID"], other["metrics"]) == (
                sandbox.sandbox_id,
                paused,
                None,
            )
            return running["metrics"]

        before = eventually(measured, "it is measured")["memUsed"]
        sandbox.commands.run("head -c 64M /dev/zero >/dev/shm/held")
        eventually(lambda: (it := measured()) and it["memUsed"] > before + 48 * MIB, "its memory shows")

    ours, theirs = pty.openpty()
    with watching(cluster, stdout=theirs), open(ours) as screen:
        os.close(theirs)
        assert "1 running, 0 parked, 1 paused" in screen.readline()
        row = rf"{sandbox.sandbox_id} +base +running +2 +\d+% +[\d.]+ MiB +1024 MiB"
        eventually(lambda: re.match(row, screen.readline()), "the screen has its row")


def test_the_tree_shows_lineage_with_exclusive_bytes(cluster, story):
    first, large, small = story[2]
    tree = cluster.json("aenv", "snapshot", "tree", "story-first")
    assert [(it["snapshotID"], it["depth"]) for it in tree] == [(first, 0), (large, 1), (small, 1)]
    assert tree[1]["exclusiveBytes"] > 3 * MIB > tree[2]["exclusiveBytes"]
    assert tree[0]["subtreeBytes"] == sum(it["exclusiveBytes"] for it in tree)
    drawn = cluster.run("aenv", "snapshot", "tree", "--sandbox", story[1]).stdout
    assert re.search(rf"^{first} +\(origin\).*\n└─ {small} +story-small", drawn, re.MULTILINE), drawn
    assert "nothing-of-that-name" in cluster.refuses("aenv", "snapshot", "tree", "nothing-of-that-name")


def test_a_blockd_that_hangs_does_not_hide_its_server(cluster, story):
    blockd = cluster.members[0].status()["pid"]
    os.kill(blockd, signal.SIGSTOP)
    try:
        found = samples(scrape(cluster)[0])
    finally:
        os.kill(blockd, signal.SIGCONT)
    assert found["aenv_server_blockd_up"] == 0 and found['aenv_server_sandboxes{state="running"}'] == 1
