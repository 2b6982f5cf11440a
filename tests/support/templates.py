"""Building templates, and looking into them."""

from e2b import Sandbox, Template

from . import PATIENT
from .layers import entry, folder, symlink, write_tar


def import_tiny(node, name="tiny"):
    """An image with no program of its own, so that every step is quick. Commands get envd's spare shell."""
    files = [entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nfirst:x:1000:1000::/:/bin/sh"), folder("root")]
    files += [folder("usr/lib"), symlink("lib", "usr/lib"), entry("usr/lib/old", b"old\n")]
    tar = write_tar(node.folder / "tiny.tar", files)
    node.run("aenv-image", "import", f"rootfs:{tar}", "--name", name, "--workdir", "/usr")
    return name


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return root


def build(template, name, **options):
    """Returns the build, and the messages of its log."""
    log = []
    return Template.build(template, name, on_build_logs=lambda it: log.append(it.message), **options), log


def output(template, script):
    """What a command prints in a new sandbox, as words."""
    sandbox = Sandbox.create(template, **PATIENT)
    try:
        return sandbox.commands.run(script, timeout=600).stdout.split()
    finally:
        sandbox.kill()
