"""Builds `code-interpreter-v1`, the template that E2B's `e2b-code-interpreter` packages start by default.

Usage: python template.py [BASE]    with E2B_API_URL and E2B_API_KEY set. BASE needs Python 3.11 or later, and pip.
"""

import sys
from pathlib import Path

from e2b import Template, wait_for_url

HOME = "/opt/code-interpreter"


def main(base: str = "base") -> None:
    template = (
        Template(file_context_path=Path(__file__).parent)
        .from_template(base)
        .copy("requirements.txt", f"{HOME}/", user="root")
        .run_cmd(f"python3 -m pip install --no-cache-dir --requirement {HOME}/requirements.txt", user="root")
        .run_cmd("python3 -m bash_kernel.install", user="root")
        .set_user("user")
        .set_workdir("/home/user")
        # A kernel finds what `pip install` puts there later only if the folder existed when it started.
        .run_cmd('mkdir -p "$(python3 -m site --user-site)"')
        .copy(["server.py", "contexts.py", "formats.py"], f"{HOME}/", user="root")
        .set_start_cmd(f"exec python3 {HOME}/server.py", wait_for_url("http://127.0.0.1:49999/health"))
    )
    Template.build(
        template, "code-interpreter-v1", on_build_logs=lambda entry: print(entry.message, flush=True)
    )


if __name__ == "__main__":
    main(*sys.argv[1:2])
