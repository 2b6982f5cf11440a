"""A user's program for E2B's Python SDK 2.10.2. It fails on the first surprise."""

import asyncio
import urllib.request

from e2b import AsyncSandbox, CommandExitException, FileType, Sandbox, SandboxQuery, SandboxState

sandbox = Sandbox.beta_create(metadata={"a b": "50% & é"}, envs={"A": "b"}, auto_pause=True)
assert sandbox.commands.run("echo $A; ln -s /etc link").stdout == "b\n"
try:
    sandbox.commands.run("exit 3")
    raise AssertionError("it must fail")
except CommandExitException as failure:
    assert failure.exit_code == 3
assert sandbox.files.get_info("link").type == FileType.DIR

watch = sandbox.files.watch_dir("/tmp")
sandbox.files.write("/tmp/past", "kept")
assert "past" in {event.name for event in watch.get_new_events()}
assert sandbox.get_metrics()[0].mem_total > 0

sandbox.beta_pause()
query = SandboxQuery(metadata={"a b": "50% & é"}, state=[SandboxState.PAUSED])
assert [it.sandbox_id for it in Sandbox.list(query).next_items()] == [sandbox.sandbox_id]
# From here on, its calls to envd carry no routing headers.
sandbox = Sandbox.connect(sandbox.sandbox_id)
assert sandbox.is_running()
assert urllib.request.urlopen(sandbox.download_url("/tmp/past")).read() == b"kept"


async def read():
    return await (await AsyncSandbox.connect(sandbox.sandbox_id)).files.read("/tmp/past")


assert asyncio.run(read()) == "kept"
assert (sandbox.kill(), sandbox.kill(), sandbox.is_running()) == (True, False, False)
print("done")
