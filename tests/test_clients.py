"""E2B's other clients, and a generator of requests that no client would send."""

import json
import re

import httpx
import pytest
from e2b import Sandbox

from support import clients
from support.node import KEY, Node


def test_the_javascript_sdk(node):
    assert clients.javascript(node, (clients.PROGRAMS / "sdk.mjs").read_text()).stdout == "done\n"


def test_the_old_python_sdk(node):
    assert clients.old_python(node, clients.PROGRAMS / "old_sdk.py").stdout == "done\n"


def test_e2bs_command(node):
    def e2b(*arguments, **options):
        return clients.e2b_cli(node, "sandbox", *arguments, **options)

    [sandbox_id] = set(re.findall(r"\b[a-z0-9]{20}\b", e2b("create", "base", "--detach").stdout))
    done = e2b("exec", sandbox_id, "--", "sh -c 'tr a-z A-Z; exit 4'", input="typed", check=False)
    assert (done.stdout, done.returncode) == ("TYPED", 4)
    assert "tr a-z A-Z" in e2b("logs", sandbox_id).stdout
    assert "Memory" in e2b("metrics", sandbox_id).stdout
    e2b("pause", sandbox_id)
    listed = json.loads(e2b("list", "--state", "paused", "--format", "json").stdout)
    assert [it["sandboxId"] for it in listed] == [sandbox_id]
    e2b("resume", sandbox_id)
    assert "running" in e2b("info", sandbox_id).stdout
    e2b("kill", sandbox_id)
    assert node.http.get(f"/sandboxes/{sandbox_id}").status_code == 404


def test_every_documented_route_but_health_needs_the_key(node):
    assert httpx.get(f"{node.url}/openapi.json", trust_env=False).status_code == 401
    paths = node.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, item in paths.items() for method in item if item[method]["security"]]
    assert {"/health"} <= set(paths) - {path for _, path in routes} and len(routes) > 30
    for method, path in routes:
        assert node.http.request(method, path, headers={"X-API-Key": "wrong"}).status_code == 401, path


@pytest.mark.parametrize("phase", ["fuzzing", pytest.param("coverage", marks=pytest.mark.long)])
def test_generated_requests_get_the_documented_answers(fallback, phase):
    schemathesis = clients.installed("schemathesis") / "bin/schemathesis"
    # A generated name must lead to no registry.
    with Node(**fallback, AENV_REGISTRIES="127.0.0.1:9") as node:
        node.run("aenv-server", "setup")
        node.start().for_sdk()

        def generate(config, *flags):
            (node.folder / "schemathesis.toml").write_text(config)
            checks = "not_a_server_error,status_code_conformance,content_type_conformance"
            flags += ("--checks", f"{checks},response_schema_conformance", "--phases", phase)
            flags += ("--header", f"X-API-Key: {KEY}", "--request-timeout", "300")
            flags += ("--seed", "1", "--max-examples", "8", "--suppress-health-check", "all")
            clients.run(node, schemathesis, "run", f"{node.url}/openapi.json", *flags)

        sandbox = Sandbox.create(timeout=3600)
        sandbox.files.write("kept", "yes")
        harmless = "/sandboxes/.id./(logs|metrics|network|paused-retention|refreshes|connect)"
        generate(f'[parameters]\n"path.id" = "{sandbox.sandbox_id}"\n', "--include-path-regex", harmless)
        assert sandbox.files.read("kept") == "yes"
        # It finds real IDs and names in the answers, and uses them.
        generate("")
