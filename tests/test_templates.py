"""E2B's template builder, through its SDKs."""

import concurrent.futures
import hashlib
import json
import subprocess
import uuid

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file, wait_for_port
from e2b.exceptions import TemplateNotFoundException

from support import PATIENT, clients, eventually
from support.layers import debian_python_with, entry, write_tar
from support.node import Node
from support.registry import LOGIN, registry
from support.s3 import minio, request
from support.templates import build, import_tiny, output, write_files

RANDOM = "cat /proc/sys/kernel/random/uuid"


@pytest.fixture(scope="module")
def tiny(shared_node):
    return import_tiny(shared_node)


def cached(log):
    """The labels of the user's steps that came from the cache."""
    labels = [line.split()[1].strip("[]") for line in log if line.startswith("CACHED")]
    return [label for label in labels if label.isdigit()]


def status(info):
    return Template.get_build_status(info).status.value


def await_line(info, line):
    def is_there():
        found = Template.get_build_status(info)
        assert found.status.value == "building", found
        return line in found.logs

    eventually(is_there, f"the build says {line}")


def tags(name):
    return {tag.tag: tag.build_id for tag in Template.get_tags(name)}


def test_every_kind_of_step(node, tiny, tmp_path):
    files = {
        "a.txt": "a\n",
        "src/m.py": "m\n",
        "src/deep/n.py": "n\n",
        "src/.hidden": "h\n",
        "root/lib/new": "new\n",
    }
    write_files(
        tmp_path, files | {f"src/{'é long name ' * 12}": "", "src/x.log": "", ".dockerignore": "**/*.log"}
    )
    (tmp_path / "src/link").symlink_to("/no/where")
    template = (
        Template(file_context_path=tmp_path)
        .from_image(tiny)
        .run_cmd("echo $(id -un) $PWD > first")
        .set_envs({"A": "one", "QUOTED": "'$(id)' \\n"})
        .set_envs({"B": "$A:${HOME}:${NONE:-else}"})
        .copy("a.txt", "renamed")
        .set_user("builder")
        .set_workdir("/srv/app")
        .set_workdir("inner")
        .copy("src", "tree")
        .copy("src/**/*.py", "/globbed", user="1000:7", mode=0o750, gzip=False)
        .copy("root/", "/", user="root")
        .run_cmd("echo $(id -un) > /by-root", user="root")
        .run_cmd("echo $(id -un) $B > note")
    )
    info, log = build(template, "team/steps", cpu_count=2)
    assert any("without the tools" in line and "sudo curl git" in line for line in log)

    sandbox = Sandbox.create("team/steps", **PATIENT)
    assert sandbox.get_info().template_id == info.template_id == "team/steps"

    def sh(script):
        return sandbox.commands.run(script, timeout=600).stdout.split()

    assert sh("id -un; pwd; echo $QUOTED $E2B_TEMPLATE_ID") == [
        "builder",
        "/srv/app/inner",
        "'$(id)'",
        "\\n",
        "team/steps",
    ]
    assert sh("cat /home/user/first /by-root note") == [
        "user",
        "/home/user",
        "root",
        "builder",
        "one:/home/user:else",
    ]
    assert sh("cat /home/user/renamed tree/.hidden tree/deep/n.py; readlink tree/link") == [
        "a",
        "h",
        "n",
        "/no/where",
    ]
    assert sh("ls -A tree | wc -l; stat -c %U /home/user/renamed /srv/app tree/deep/n.py") == [
        "5",
        "user",
        "builder",
        "builder",
    ]
    assert sandbox.files.get_info("/globbed/deep/n.py").mode == 0o750
    assert sh("stat -c %u:%g /globbed/m.py; id -u user") == ["1000:7", "1001"]
    assert sh("readlink /lib; cat /lib/old /usr/lib/new; ls -d /.aenv* || true") == ["usr/lib", "old", "new"]


@pytest.mark.long
def test_only_what_changed_runs_again(node, tiny, tmp_path):
    def attempt(content, last, forced=False, **options):
        template = Template(file_context_path=write_files(tmp_path, {"file": content})).from_image(tiny)
        template = template.run_cmd(f"{RANDOM} > one")
        template = (
            (template.skip_cache() if forced else template)
            .copy("file", "file")
            .run_cmd(f"echo {last} > last")
        )
        return build(template, "cache", **options)

    first, log = attempt("a", 1)
    [mark] = output("cache", "cat one")
    assert cached(log) == []
    assert cached(attempt("a", 2)[1]) == ["1", "2"]
    starts = node.log.read_text().count("captured")
    assert cached(attempt("a", 2)[1]) == ["1", "2", "3"]
    assert node.log.read_text().count("captured") == starts
    assert cached(attempt("a", 2, forced=True)[1]) == ["1"]
    assert cached(attempt("b", 2)[1]) == ["1"]
    assert output("cache", "cat one file last") == [mark, "b2"]
    assert cached(attempt("b", 2, skip_cache=True)[1]) == []
    assert output("cache", "cat one") != [mark]
    assert output(f"cache:{first.build_id}", "cat one file last") == [mark, "a1"]


def test_a_failure_names_its_step_and_shows_its_output(node, tiny):
    template = Template().from_image(tiny).set_envs({"A": "b"})
    template = template.run_cmd("seq 250; sleep 1; printf '\\033[31mbroken\\033[0m' >&2; exit 7")
    info = Template.build_in_background(template, "failing")
    eventually(lambda: status(info) == "error", "it has failed")
    reason = Template.get_build_status(info).reason
    assert reason.step == "2"
    assert reason.message.startswith("step 2 (RUN seq 250;")
    assert "exit status 7" in reason.message and reason.message.endswith("\n250\nbroken")

    lines = []
    while more := Template.get_build_status(info, logs_offset=len(lines)).log_entries:
        lines += [it.message for it in more]
    assert [line for line in lines if line.isdigit()] == [str(number + 1) for number in range(250)]
    logs = f"/templates/failing/builds/{info.build_id}/logs"
    last = node.http.get(logs, params={"direction": "backward", "limit": 2}).json()["logs"]
    assert [(it["level"], it["step"]) for it in last] == [("error", "2"), ("info", "2")]
    assert tags("failing") == {"default": info.build_id}
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create(f"failing:{info.build_id}")

    for template, message in [
        (
            Template().from_template("missing"),
            'the base cannot be used: the template "missing" does not exist',
        ),
        (Template().from_image(tiny).run_cmd("true", user="nobody"), "has no user 'nobody'"),
        (Template().from_image(tiny).set_start_cmd("echo why; exit 3", "false"), "start command.*3\nwhy"),
        (
            Template().from_image(tiny).run_cmd("poweroff -f", user="root"),
            r"step 1 \(RUN poweroff -f\) failed",
        ),
        (Template().from_aws_registry("127.0.0.1:9/a", "id", "secret", "region"), "does not support.*`aws`"),
    ]:
        with pytest.raises(BuildException, match=message):
            build(template, "failing")
    with pytest.raises(BuildException, match="MiB of the disk are free"):
        build(Template().from_image(tiny), "failing", min_free_disk_mb=100_000)


@pytest.mark.long
def test_a_start_command_is_captured_running(node):
    start = f"{RANDOM} > started; exec python3 -m http.server 8123"
    template = (
        Template()
        .from_base_image()
        .run_cmd("sudo -n touch /by-sudo")
        .set_start_cmd(start, wait_for_port(8123))
    )
    _, log = build(template, "web")
    assert not any("without the tools" in line for line in log)
    probe = "curl -s localhost:8123/started"
    [mark] = output("web", probe)
    assert output("web", f"{probe}; ls /by-sudo") == [mark, "/by-sudo"]

    build(Template().from_template("web").run_cmd("mv started earlier"), "web-child")
    [earlier, again] = output("web-child", f"cat earlier; {probe}")
    assert earlier == mark != again


def test_a_snapshot_is_a_base_with_what_it_had_not_written_out(node, tiny):
    sandbox = Sandbox.create(tiny, **PATIENT)
    sandbox.files.write("/unsynced", "kept")
    snapshot = sandbox.create_snapshot().snapshot_id
    build(Template().from_template(snapshot), "settled", memory_mb=512)
    started = Sandbox.create("settled", **PATIENT)
    assert (started.files.read("/unsynced"), started.get_info().memory_mb) == ("kept", 512)
    assert started.commands.run("id -un; pwd").stdout.split() == ["root", "/usr"]
    assert Template.delete(snapshot)


def test_tags_and_the_catalogue(node, tiny):
    def version(number, name, **options):
        return build(Template().from_image(tiny).set_envs({"V": str(number)}), name, **options)[0].build_id

    def started(name):
        return output(name, "echo $V")

    assert not Template.exists("shop")
    with pytest.raises(TemplateNotFoundException):
        Template.get_info("shop")
    one, two = version(1, "shop:v1", tags=["stable"]), version(2, "shop")
    assert tags("shop") == {"v1": one, "stable": one, "default": two}
    assert [Template.exists(name) for name in ["shop", "shop:v1", "shop:v2"]] == [True, True, False]
    assert Template.assign_tags("shop", ["stable", "shop:v2"]).build_id == two
    assert (started("shop:stable"), started("shop:v1")) == (["2"], ["1"])

    waiting = Template().from_image(tiny).run_cmd("echo waiting; sleep 3600")
    third = Template.build_in_background(waiting, "shop")
    assert tags("shop")["default"] == third.build_id
    await_line(third, "waiting")
    assert node.http.get("/v2/sandboxes").json() == []
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create(f"shop:{third.build_id}")
    detail = Template.get_info("shop")
    assert (detail.build_status.value, detail.default_build.build_id, detail.build_count) == (
        "building",
        two,
        3,
    )
    pages, builds = Template.list_builds("shop", limit=2), []
    while pages.has_next:
        builds += [(it.build_id, it.tags) for it in pages.next_items()]
    assert builds == [(third.build_id, ["default"]), (two, ["default", "stable", "v2"]), (one, ["v1"])]
    assert [
        it.build_id for it in Template.list_builds("shop", tags=["v1"], statuses=["ready"]).next_items()
    ] == [one]
    assert Template.delete(f"shop:{third.build_id}")
    eventually(lambda: not node.vmms(), "the build has stopped")

    Template.remove_tags("shop", "v1")
    assert Template.delete("shop:v2")
    assert tags("shop") == {"default": two, "stable": two}
    assert started(f"shop:{one}") == ["1"]

    image = Template.assign_tags(tiny, "again").build_id
    assert tags(tiny) == {"default": image, "again": image}
    assert output(f"{tiny}:{image}", "pwd") == ["/usr"]
    pages, names = Template.list(limit=1), []
    while pages.has_next:
        names += [it.template_id for it in pages.next_items()]
    assert {"base", "shop", tiny} <= set(names) and len(set(names)) == len(names)
    assert (Template.delete("shop"), Template.delete("shop"), Template.exists("shop")) == (True, False, False)
    assert "shop:" not in node.run("aenv-image", "list").stdout


def test_builds_with_a_common_start_share_it(node, tiny, request):
    if request.config.getoption("--through-gateway"):
        pytest.skip("builds that run at once on different nodes do not wait for each other")

    def attempt(name):
        build(Template().from_image(tiny).run_cmd(f"{RANDOM} > shared").set_envs({"N": name}), name)
        return output(name, "cat shared")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        one, two = pool.map(attempt, ["twin-a", "twin-b"])
    assert one == two


def test_an_image_is_imported_with_its_login(node, tiny, tmp_path):
    with registry(tmp_path, private=True) as address:
        image = f"{address}/team/private:1"
        node.run("aenv-image", "export", tiny, f"oci:{tmp_path}/layout")
        push = [
            "skopeo",
            "--insecure-policy",
            "copy",
            "--dest-tls-verify=false",
            f"--dest-creds={':'.join(LOGIN)}",
        ]
        subprocess.run([*push, f"oci:{tmp_path}/layout", f"docker://{image}"], check=True)
        with pytest.raises(BuildException, match="the base cannot be used") as refusal:
            build(Template().from_image(image, LOGIN[0], "mistaken"), "private")
        assert "mistaken" not in str(refusal.value) + node.log.read_text()
        assert "Importing it" in build(Template().from_image(image, *LOGIN), "private")[1]
        assert Template.delete(image)
        account = Template(file_context_path=write_files(tmp_path, {"account.json": LOGIN[1]}))
        assert "Importing it" in build(account.from_gcp_registry(image, "account.json"), "private")[1]
    assert "Importing it" not in build(Template().from_image(image), "private")[1]
    assert output("private", "cat /lib/old") == ["old"]


@pytest.mark.long
def test_the_images_package_manager_adds_what_it_lacks(node, tmp_path):
    control = (
        "Package: procps\nVersion: 9:99\nArchitecture: all\nMaintainer: nobody\nDescription: a stand-in\n"
    )
    write_files(tmp_path / "package", {"DEBIAN/control": control, "usr/bin/pgrep": "#!/bin/sh\necho added\n"})
    (tmp_path / "package/usr/bin/pgrep").chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", tmp_path / "package", tmp_path / "deb"], check=True)
    deb = (tmp_path / "deb").read_bytes()
    index = f"{control}Filename: procps.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    files = [
        entry("usr/bin/.wh.pgrep"),
        entry("repo/procps.deb", deb),
        entry("repo/Packages", index.encode()),
    ]
    files += [
        entry("etc/apt/.wh.sources.list.d"),
        entry("etc/apt/sources.list", b"deb [trusted=yes] file:/repo ./\n"),
    ]
    source = debian_python_with(tmp_path, write_tar(tmp_path / "layer", files))
    node.run("aenv-image", "import", source, "--name", "lacking")
    _, log = build(Template().from_image("lacking"), "completed")
    assert "The image lacks procps" in log
    assert output("completed", "pgrep; sudo -n id -un; echo $GREETING") == ["added", "root", "hello"]


def test_bad_requests_change_nothing(node, tiny):
    for body, word in [
        ({}, "name"),
        ({"name": "Bad Name"}, "not a valid name"),
        ({"name": "bad", "tags": ["../x"]}, "not a tag"),
        ({"name": f"bad:{uuid.uuid4()}"}, "not a tag"),
        ({"name": "bad", "cpuCount": 0}, "cpuCount"),
    ]:
        refused = node.http.post("/v3/templates", json=body)
        assert (refused.status_code, word in refused.json()["message"]) == (400, True), refused.text
    assert not Template.exists("bad")

    build_id = node.http.post("/v3/templates", json={"name": "bad"}).json()["buildID"]
    start, digest = f"/v2/templates/bad/builds/{build_id}", "ab" * 32
    copy = {"type": "COPY", "args": ["a", "b"], "filesHash": digest}
    for steps, word in [
        ([{"type": "HEALTHCHECK", "args": []}], "does not support"),
        ([{"type": "ENV", "args": ["A"]}], "step 1"),
        ([{"type": "ENV", "args": ["A=", "b"]}], "variable's name"),
        ([{"type": "RUN", "args": ["\0"]}], "NUL"),
        ([copy | {"args": ["../a", "b"]}], "outside the context"),
        ([copy | {"args": ["a", "b", "", "rwx"]}], "not a mode"),
        ([copy], "have not been uploaded"),
    ]:
        refused = node.http.post(start, json={"fromImage": tiny, "steps": steps})
        assert (refused.status_code, word in refused.json()["message"]) == (400, True), refused.text
    assert node.http.post(start, json={"fromImage": tiny, "fromTemplate": tiny}).status_code == 400
    assert node.http.post(start.replace("bad", "other"), json={"fromImage": tiny}).status_code == 404
    assert tags("bad") == {}

    def link():
        return node.http.get(f"/templates/bad/files/{digest}").json()

    url = link()["url"]
    for forged in [url.replace(digest, "cd" * 32), url.replace("expires=", "expires=1")]:
        assert httpx.put(forged, content=b"x", trust_env=False).status_code == 403
    assert httpx.put(url, content=b"no tar" * 1000, trust_env=False).is_success and link()["present"]
    assert node.http.post(start, json={"fromImage": tiny, "steps": [copy]}).status_code == 202
    state = f"/templates/bad/builds/{build_id}/status"
    eventually(lambda: node.http.get(state).json()["status"] == "error", "the build has failed")
    assert not link()["present"]


def test_another_node_follows_a_build_and_a_restart_ends_it(node, fallback, tiny):
    with Node(**fallback, AENV_STORE=node.store, AENV_BARE_BUILDS="true") as other:
        other.start().for_sdk()
        common = Template().from_image(tiny).run_cmd(f"{RANDOM} > /mark")
        info = Template.build_in_background(common.run_cmd("echo waiting; sleep 3600"), "cut")
        node.for_sdk()
        await_line(info, "waiting")
        eventually(lambda: not other.status()["pending_snapshots"], "the first step is in the store")

        other.kill_server()
        other.start()
        other.assert_idle()
        other.for_sdk()
        assert "restarted" in Template.get_build_status(info).reason.message
        done = Template().from_image(tiny).run_cmd(f"{RANDOM} > /mark").set_ready_cmd(wait_for_file("/mark"))
        assert cached(build(done, "cut")[1]) == ["1"]
    node.for_sdk()
    assert status(info) == "error"
    assert output("cut", "id -un; id user || ls /mark") == ["root", "/mark"]


@pytest.mark.long
def test_on_s3_the_build_cache_expires_and_templates_stay(fallback, tmp_path):
    with minio() as store, Node(**fallback, **store, AENV_BARE_BUILDS="true") as node:
        request(store, "PUT", "/sandboxes")
        node.start().for_sdk()
        base = Template(file_context_path=write_files(tmp_path, {"file": "kept"})).from_image(
            import_tiny(node)
        )
        template = base.copy("file", "/file")
        build(template, "kept")
        assert node.json("aenv-image", "gc")["build_cache"]["count"] == 0
        assert cached(build(template, "kept")[1]) == ["1"]
        assert node.json("aenv-image", "gc", "--keep-build-cache", "0s")["build_cache"]["count"] == 4
        node.run("aenv-image", "fsck", "--deep")
        assert output("kept", "cat /file") == ["kept"]
        _, log = build(template, "kept")
        assert cached(log) == [] and "Uploaded 'file'" in log
        assert [(it.template_id, it.build_count) for it in Template.list().next_items()] == [
            ("kept", 3),
            ("tiny", 0),
        ]
        assert Template.delete("kept") and Template.delete("tiny")
        assert node.json("aenv-image", "list") == []


def test_the_other_sdks(node, tiny, tmp_path):
    write_files(tmp_path, {"src/a.txt": "copied"})
    old = f"""
from e2b import Sandbox, Template
template = Template(file_context_path={str(tmp_path)!r}).from_image({tiny!r}).copy("src", "/old").run_cmd("echo ran")
Template.build(template, alias="old", on_build_logs=lambda entry: print(entry.message))
print(Sandbox.create("old").files.read("/old/a.txt"))
"""
    lines = clients.old_python(node, "-c", old).stdout.splitlines()
    assert "ran" in lines and lines[-1] == "copied"

    new = f"""
import {{ Sandbox, Template }} from 'e2b'
const template = Template({{ fileContextPath: {json.dumps(str(tmp_path))} }}).fromTemplate('old').copy('src/*.txt', '/new/')
const built = await Template.build(template, 'team/js:v1')
await Template.assignTags('team/js:v1', 'v2')
await Template.removeTags('team/js', 'v1')
const tags = (await Template.getTags('team/js')).map((it) => it.tag)
const sandbox = await Sandbox.create(`team/js:${{built.buildId}}`)
console.log(await Template.exists('team/js'), ...tags, await sandbox.files.read('/new/a.txt'))
"""
    assert clients.javascript(node, new).stdout.split() == ["true", "v2", "copied"]


def test_e2bs_command(node, tiny, tmp_path):
    def e2b(*arguments):
        return clients.e2b_cli(node, "template", *arguments, cwd=tmp_path).stdout

    def listed():
        return {it["templateID"]: it["public"] for it in json.loads(e2b("list", "--format", "json"))}

    write_files(
        tmp_path, {"e2b.Dockerfile": f"FROM {tiny}\nARG A=arg\nCOPY a /a\nRUN echo $A >> /a\n", "a": "file\n"}
    )
    e2b("create", "by-cli")
    assert output("by-cli", "cat /a; id -un") == ["file", "arg", "user"]
    assert "by-cli" in e2b("list")
    e2b("publish", "by-cli", "--yes")
    assert listed()["by-cli"]
    e2b("delete", "by-cli", "--yes")
    assert "by-cli" not in listed()
