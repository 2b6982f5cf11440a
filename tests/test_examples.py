"""The manual's examples and the programs in examples/, against one real server; and the manual's links.

A page's blocks of one language run as one script. A block is left out if the line above says `<!-- not run: WHY -->`.
"""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest

from support import ROOT, clients
from support.layers import entry, folder, write_tar
from support.node import KEY, PROGRAMS, Node
from support.registry import registry

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(sh|python|ts)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
START = "id=$(aenv start base --detach)\n"
# What a page takes for granted.
PRELUDES = {
    ("commands.md", "sh"): START
    + """python3 -c 'import sys, e2b
e2b.Sandbox.connect(sys.argv[1]).commands.run("seq 1000", envs={"AENV_TAG": "step-7"})' "$id"\n""",
    ("snapshots.md", "python"): "from e2b import Sandbox\nsandbox = Sandbox.create()\n",
    ("snapshots.md", "sh"): START,
}
FILES = {
    "Dockerfile": "FROM base\nARG VERSION\nRUN echo $VERSION >/tmp/version\n",
    "index.html": "Hello\n",
    "server.log": re.findall(r"```json\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.DOTALL)[0],
    "tasks.txt": "oci:./layout:v2 task-18\n",
}


def blocks(is_run):
    for page in PAGES:
        for mark, language, code in BLOCK.findall(page.read_text()):
            if is_run == (not mark):
                yield page.name, language, code


def scripts():
    found = {}
    for page, language, code in blocks(is_run=True):
        found[page, language] = found.get((page, language), PRELUDES.get((page, language), "")) + code
    return [pytest.param(language, code, id=f"{page}-{language}") for (page, language), code in found.items()]


@pytest.fixture(scope="module")
def site(fallback, tmp_path_factory):
    """A server that has the images which the pages name, and whose only registry is on loopback."""
    work = tmp_path_factory.mktemp("manual")
    entries = [folder("etc"), entry("etc/os-release", b"ID=small\n"), folder("testbed"), folder("train")]
    image = f"{work}/layout:v2"
    subprocess.run(["umoci", "init", "--layout", work / "layout"], check=True)
    subprocess.run(["umoci", "new", "--image", image], check=True)
    subprocess.run(
        ["umoci", "raw", "add-layer", "--image", image, write_tar(work / "tar", entries)], check=True
    )
    with registry(work) as address:
        mirrors = {"AENV_REGISTRY_MIRRORS": f"http://{address}", "AENV_REGISTRY_MIRRORS_ONLY": "1"}
        with Node(**fallback, **mirrors, AENV_BARE_BUILDS="true") as node:
            node.registry, node.layout = address, work / "layout"
            node.run("aenv-server", "setup")
            node.start()
            for name in ["task:7", "grader", "datasets:3"]:
                node.run("aenv-image", "import", f"oci:{image}", "--name", name)
            node.run("aenv-image", "export", "grader", f"docker://{address}/library/python:3.12")
            node.await_blank()
            yield node


@pytest.fixture
def run(site, tmp_path):
    """Runs a program as a user would, after the lines that `aenv-server env` prints."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    shutil.copytree(site.layout, tmp_path / "layout")
    path = os.pathsep.join([str(PROGRAMS), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = site.env | {"PATH": path, "AENV_URL": "", "E2B_DOMAIN": "localhost"}
    exports = site.run("aenv-server", "env").stdout
    assert KEY in exports

    def run(*command):
        return clients.run(
            site, "sh", "-c", exports + 'exec "$@"', "sh", *command, env=env, cwd=tmp_path
        ).stdout

    yield run
    for leftover in site.http.get("/v2/sandboxes").json():
        site.http.delete(f"/sandboxes/{leftover['sandboxID']}")


def typescript(run, folder, source):
    installed = clients.installed("node")
    (folder / "node_modules").symlink_to(installed / "e2b/node_modules")
    shutil.copy(ROOT / "examples/package.json", folder)
    (folder / "example.ts").write_text(source)
    return run(installed / "bin/node", "example.ts")


@pytest.mark.parametrize(("language", "code"), scripts())
def test_a_pages_examples_run(site, run, tmp_path, language, code):
    code = code.replace("registry.example", site.registry)
    if language == "ts":
        typescript(run, tmp_path, code)
    else:
        # From a file, since a template's definition looks for its own folder.
        (tmp_path / "example").write_text(code)
        run(*{"sh": ["bash", "-euxo", "pipefail"], "python": [sys.executable]}[language], "example")


@pytest.mark.parametrize("name", ["quickstart.py", "quickstart.ts"])
def test_a_quick_start(site, run, tmp_path, name):
    path = ROOT / "examples" / name
    said = run(sys.executable, path) if name.endswith(".py") else typescript(run, tmp_path, path.read_text())
    assert said == "hello from Linux\nchild 0: past, future 0\nchild 1: past, future 1\nparent: past\n"
    assert site.http.get("/v2/sandboxes").json() == []


@pytest.mark.parametrize(
    ("images", "group", "steps"),
    [(["base"], 2, 1), pytest.param(["base", "base:default"], 4, 3, marks=pytest.mark.long)],
)
def test_the_rollout_rewards_only_honest_work_and_leaves_nothing(site, run, images, group, steps):
    before = site.http.get("/snapshots").json()
    said = run(sys.executable, ROOT / "examples/rollout.py", *images, f"--group={group}", f"--steps={steps}")
    grades = ["1, passed", "0, changed the tests", "0, failed"]
    assert said.splitlines()[:-1] == [
        f"{image} #{number}: reward {grades[number % 3]}; {steps} checkpoints"
        for image in images
        for number in range(group)
    ]
    assert (site.http.get("/v2/sandboxes").json(), site.http.get("/snapshots").json()) == ([], before)


def test_the_examples_that_are_not_run_parse_and_have_real_flags():
    for page, language, code in blocks(is_run=False):
        if language == "python":
            ast.parse(code)
        else:
            subprocess.run(["bash", "-n"], input=code, text=True, check=True)
            for program, rest in re.findall(r"^(?:sudo )?(aenv(?:-\w+)?) ([^#&|\n]*)", code, re.MULTILINE):
                words = [word for word in rest.split()[:1] if word.isalpha()]
                manual = subprocess.check_output([PROGRAMS / program, *words, "--help"], text=True)
                if words or not re.search(r"\b(status|warm)\b", rest):
                    assert [it for it in re.findall(r"--[a-z-]+", rest) if it not in manual] == [], page


def test_the_settings_that_are_shown_are_taken(tmp_path):
    shown = [it for page in PAGES for it in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]
    assert shown
    for text in [*shown, (ROOT / "deploy/etc/config.toml").read_text()]:
        text = re.sub(r"^# (?=\w+ = )", "", text, flags=re.MULTILINE).replace("…", "5e" * 20)
        (tmp_path / "config.toml").write_text(text)
        command = [PROGRAMS / "aenv-server", "--dev", "--config", tmp_path / "config.toml", "env"]
        subprocess.run(command, env={}, check=True)


def anchors(page):
    text = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_in_the_index():
    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", *(ROOT / "docs/reference").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    index = (ROOT / "docs/README.md").read_text()
    assert [page.name for page in PAGES if page.name != "README.md" and f"({page.name})" not in index] == []
