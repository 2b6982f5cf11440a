"""`aenv build`, `aenv template` and `aenv pull --start-cmd`."""

import functools
import hashlib
import http.server
import io
import json
import signal
import subprocess
import tarfile
import threading

import pytest
from e2b import Sandbox

from support import PATIENT, eventually
from support.registry import registry
from support.templates import import_tiny, output, write_files

DOCKERFILE = r"""# syntax=docker/dockerfile:1
ARG BASE=unset
FROM never/needed AS unused

FROM $BASE AS maker
ARG WORD=default
WORKDIR /out
RUN --mount=source=src/main.txt,target=/in/main.txt --mount=type=cache,target=/var/cache/x <<EOF
set -e
echo "$WORD" $(cat /in/main.txt) > made
mkdir -p tree/deep && echo leaf > tree/deep/leaf && chown 7:8 tree/deep/leaf
ln -s tree alias
touch /var/cache/x/junk
EOF

FROM scratch AS bundle
COPY --from=maker /out/ma* /out/alias /bundle/

FROM $BASE
ENV GREETING="hello world" \
    # a comment
    PATH=/app/bin:$PATH
COPY --from=bundle / /
COPY --chown=first --chmod=0700 . /context
ADD pack.tar.gz /unpacked
ADD --checksum=sha256:SUM URL/served.txt /fetched/
COPY --chmod=755 <<-EOF /app/bin/greet
	#!/dev/.aenv/bin/sh
	echo $GREETING \$1
EOF
RUN <<EOF
#!/dev/.aenv/bin/awk -f
BEGIN { print "by awk" > "awk.txt" }
EOF
USER first
CMD ["greet"]
"""


@pytest.fixture(scope="module")
def tiny(shared_node):
    return import_tiny(shared_node, "tiny-base")


@pytest.fixture
def served(tmp_path):
    folder = write_files(tmp_path / "served", {"served.txt": "downloaded\n"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.long
def test_a_dockerfile_with_stages(node, tiny, served, tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("inside/empty"))
    text = DOCKERFILE.replace("URL", served).replace("SUM", hashlib.sha256(b"downloaded\n").hexdigest())
    files = {"src/main.txt": "source\n", "secret.env": "", "keep.env": "", "pack.tar.gz": packed.getvalue()}
    # As Notepad saves them.
    for name, content in {"Dockerfile": text, ".dockerignore": "*.env\n!keep.env\n*ocker*\n"}.items():
        files[name] = "\ufeff" + content.replace("\n", "\r\n")
    context = write_files(tmp_path / "Staged", files)
    command = ["aenv", "build", context, "--build-arg", f"BASE={tiny}", "--build-arg", "WORD"]
    assert node.run(*command, env={"WORD": "given"}).stdout == "staged:default\n"

    sandbox = Sandbox.create("staged", **PATIENT)

    def sh(script):
        return sandbox.commands.run(script, timeout=600).stdout.split()

    assert sh("id -un; pwd; greet you; echo ${WORD-unset}") == [
        "first",
        "/usr",
        "hello",
        "world",
        "you",
        "unset",
    ]
    assert sh("cat /bundle/made awk.txt; stat -c %u:%g /bundle/deep/leaf") == [
        "given",
        "source",
        "by",
        "awk",
        "7:8",
    ]
    assert sh("ls -A /context; stat -c %U:%a /context/src") == ["keep.env", "pack.tar.gz", "src", "first:700"]
    assert sh("find /unpacked -type f; stat -c %a /; ls -d /.aenv* || id -u user") == [
        "/unpacked/inside/empty",
        "755",
        "1001",
    ]
    assert sandbox.files.read("/fetched/served.txt") == "downloaded\n"

    (context / "secret.env").write_text("changed")
    log = node.run(*command, env={"WORD": "given"}).stderr.splitlines()
    assert not [line for line in log if line.startswith("[") and line.split()[1] in ("RUN", "COPY", "ADD")]
    node.run(*command, "--target", "maker", "--bare", "--name", "staged:maker", env={"WORD": "given"})
    assert output("staged:maker", "cat made; ls -d /in /var/cache/x || id user || echo none") == [
        "given",
        "source",
        "none",
    ]

    assert "staged\tready\t2\t1024 MiB\t3\t" in node.run("aenv", "template", "list").stdout
    assert [it["tag"] for it in node.json("aenv", "template", "ls", "staged")] == ["maker", "default"]
    node.run("aenv", "template", "rm", "staged")
    assert "does not exist" in node.refuses("aenv", "template", "delete", "staged")


def test_a_mistake_is_named_with_its_line(node, tiny, served, tmp_path):
    def refusal(instruction):
        text = f"FROM {tiny}\n\n{instruction}\n"
        return node.refuses(
            "aenv", "build", tmp_path, "--file", "-", "--name", "mistake", "--bare", input=text
        )

    assert "has no Dockerfile" in node.refuses("aenv", "build", tmp_path)
    assert "line 3: missing is not in the build's context" in refusal("COPY missing /")
    assert "its checksum is sha256:" in refusal(f"ADD --checksum=sha256:00 {served}/served.txt /")
    assert "mistake" not in node.run("aenv", "template", "list").stdout
    assert refusal("RUN echo why; false").endswith(
        "step 3 (RUN echo why; false) failed: exit status 1\nwhy\n"
    )
    assert "the source has no /missing" in refusal(f"COPY --from={tiny} /missing /")


def test_ctrl_c_stops_the_build(node, tiny, tmp_path):
    write_files(tmp_path, {"Dockerfile": f"FROM {tiny}\nRUN echo waiting; sleep 3600"})
    command = [node.program("aenv"), "build", tmp_path / "Dockerfile", "-t", "stopped", "--bare"]
    with subprocess.Popen(command, env=node.env, stderr=subprocess.PIPE, text=True) as build:
        assert "waiting\n" in build.stderr
        build.send_signal(signal.SIGINT)
        assert "was stopped" in build.stderr.read() and build.wait() == 1
    eventually(lambda: not node.vmms(), "its VM has ended")
    assert "stopped" not in node.run("aenv", "template", "list").stdout


def test_images_come_from_a_registry(node, tiny, tmp_path):
    with registry(tmp_path) as address:
        for name in ["pulled", "built"]:
            node.run("aenv-image", "export", tiny, f"docker://{address}/{name}:1")
        start = ["--start-cmd", "touch /up; exec sleep 3600", "--ready-cmd", "test -f /up"]
        done = node.run("aenv", "pull", f"{address}/pulled:1", "--name", "service", *start, "--json")
        assert json.loads(done.stdout)["name"] == "service:default"
        text = f'FROM {address}/built:1\nENTRYPOINT ["a"]\nCMD b'
        node.run("aenv", "build", tmp_path, "-f", "-", "-t", "exported", "--bare", input=text)
    assert output("service", "pwd; pidof sleep | wc -w") == ["/usr", "1"]
    node.run("aenv-image", "export", "exported", f"oci:{tmp_path}/layout")
    shown = subprocess.run(
        ["skopeo", "inspect", "--config", f"oci:{tmp_path}/layout"], check=True, capture_output=True
    )
    config = json.loads(shown.stdout)["config"]
    assert (config["Entrypoint"], config["Cmd"]) == (["a"], ["/bin/sh", "-c", "b"])


def test_a_template_named_after_its_image_builds_on_the_image_and_steps_start_no_services(node, tmp_path):
    import_tiny(node, "own:latest")
    for word in ["one", "two"]:
        # The image has no systemd, so a step that started it would fail.
        steps = f"ENV AENV_INIT=systemd\nRUN echo {word} >>/log\n"
        (tmp_path / "Dockerfile").write_text(f'FROM own\nSHELL ["/bin/bash", "-c"]\n{steps}')
        node.run("aenv", "build", tmp_path, "--name", "own", "--bare")
    assert Sandbox.create("own", envs={"AENV_INIT": ""}).files.read("/log") == "two\n"
