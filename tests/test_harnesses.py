"""Programs that are built on E2B's SDK, unmodified: Harbor, and the code interpreter's client.

Guests have no uplink, so what they would install is fetched here and comes in by image or by build context.
"""

import json
import re
import subprocess
import sys
import tarfile

import pytest

from support import ROOT, clients, free_port
from support.layers import debian_python_with
from support.templates import write_files

pytestmark = pytest.mark.harness

INTERPRETER = ROOT / "templates/code-interpreter"
TASK = {
    "instruction.md": "Write the sum of numbers.txt to answer.txt.\n",
    "task.toml": """schema_version = "1.4"
[verifier]
timeout_sec = 900.0
[agent]
timeout_sec = 900.0
[environment]
build_timeout_sec = 900.0
""",
    "environment/Dockerfile": """FROM base
COPY tmux/ /
ENV PATH=/opt/task/bin:$PATH
COPY --chmod=755 total /opt/task/bin/
WORKDIR /app
RUN seq 100 > numbers.txt
""",
    "environment/total": '#!/bin/bash\necho $(($(paste -sd+ "$1")))\n',
    "solution/solve.sh": "#!/bin/bash\ntotal numbers.txt > answer.txt\n",
    "tests/test.sh": "#!/bin/bash\ngrep -cx 5050 /app/answer.txt > /logs/verifier/reward.txt || echo 0 > /logs/verifier/reward.txt\n",
}


def run(node, program, *arguments):
    # Whatever else it might call gets a closed port of loopback.
    proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], f"http://127.0.0.1:{free_port()}")
    quiet = {"NO_PROXY": "127.0.0.1", "HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env = clients.environment(node) | proxies | quiet | {"PYTHONPATH": str(clients.PROGRAMS)}
    return clients.run(node, clients.installed("harnesses") / "bin" / program, *arguments, env=env)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("task"), TASK)
    packages = folder.parent / "tmux.tar"
    subprocess.run(["mmdebstrap", "--variant=extract", "--include=tmux", "bookworm", packages], check=True)
    with tarfile.open(packages) as archive:
        wanted = [it for it in archive if re.search(r"bin/tmux$|lib(event_core|utempter)[^/]*\.so", it.name)]
        archive.extractall(folder / "environment/tmux", wanted)
    return folder


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0), ("tmux_agent:TmuxAgent", 1)])
def test_harbor_scores_a_task(node, task, tmp_path, agent, reward):
    done = run(
        node,
        "harbor",
        "run",
        "--path",
        task,
        "--env",
        "e2b",
        "--agent",
        agent,
        "--jobs-dir",
        tmp_path,
        "--yes",
    )
    [result] = (json.loads(path.read_text()) for path in tmp_path.glob("*/*/result.json"))
    assert result["exception_info"] is None, result["exception_info"]["exception_traceback"]
    assert result["verifier_result"]["rewards"] == {"reward": reward}, done.stdout
    assert node.http.get("/v2/sandboxes").json() == []
    [template] = (
        it for it in node.http.get("/v2/templates").json() if it["templateID"].startswith("harbor-")
    )
    assert template["buildCount"] == 1


def test_the_code_interpreter(node, tmp_path):
    site = tmp_path / "site"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "--target",
        site,
    ]
    wheels = [
        "--python-version=3.11",
        "--only-binary=:all:",
        "--requirement",
        INTERPRETER / "requirements.txt",
    ]
    subprocess.run([*install, *wheels], check=True)
    with tarfile.open(tmp_path / "layer", "w") as layer:
        layer.add(site, "usr/local/lib/python3.11/dist-packages")
    source = debian_python_with(tmp_path, tmp_path / "layer", "--config.env=PIP_NO_INDEX=1")
    node.run("aenv-image", "import", source, "--name", "with-packages")

    run(node, "python", INTERPRETER / "template.py", "with-packages")
    assert run(node, "python", clients.PROGRAMS / "interpret.py").stdout == "done\n"
