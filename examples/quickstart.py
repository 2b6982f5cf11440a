"""A first sandbox, with E2B's Python SDK: commands, files, a pause and a fork.

pip install e2b
eval "$(sudo aenv-server env)"
python quickstart.py
"""

from e2b import Sandbox


def main() -> None:
    with Sandbox.create("base") as sandbox:
        sandbox.files.write("notes", "past")
        print(sandbox.commands.run("echo hello from $(uname -s)").stdout, end="")

        # A paused sandbox holds no memory and no CPU. Any process can resume it by its ID.
        sandbox.pause()
        resumed = Sandbox.connect(sandbox.sandbox_id)

        for number, child in enumerate(resumed.fork(count=2)):
            if isinstance(child, Exception):
                raise child
            with child:
                child.commands.run(f"printf ', future {number}' >>notes")
                print(f"child {number}:", child.files.read("notes"))
        print("parent:", resumed.files.read("notes"))


if __name__ == "__main__":
    main()
