"""A user's program for `e2b-code-interpreter`. It fails on the first surprise."""

import base64

from e2b_code_interpreter import Sandbox, SandboxException, TimeoutException

sandbox = Sandbox.create(envs={"OWN": "sandbox"}, timeout=3600, request_timeout=900)
other = Sandbox.create(timeout=3600, request_timeout=900)


def run(code, where=sandbox, **options):
    done = where.run_code(code, **{"timeout": 900} | options)
    assert not done.error, done.error
    return done


def refused(call, **options):
    try:
        call(**options)
    except SandboxException as error:
        return error
    raise AssertionError("it was not refused")


assert run("x = 41").execution_count == 1
assert run("x + 1").text == "42"
done = run("import sys; print('out'); print('err', file=sys.stderr); 'text'")
assert (done.logs.stdout, done.logs.stderr, done.text) == (["out\n"], ["err\n"], "text"), done
error = sandbox.run_code("1 / 0").error
assert (error.name, error.value) == ("ZeroDivisionError", "division by zero") and "1 / 0" in error.traceback
assert other.run_code("x").error.name == "NameError"
draw = "import random, numpy; f'{random.random()} {numpy.random.rand()}'"
assert not set(run(draw).text.split()) & set(run(draw, other).text.split())
other.kill()

variables = "import os; ' '.join(os.environ.get(name, '-') for name in ['OWN', 'ONCE'])"
assert run(variables, envs={"ONCE": "now", "OWN": "over"}).text == "over now"
assert run(variables).text == "sandbox -"

[plot] = run(
    "import matplotlib.pyplot as plt; plt.plot([1, 2], [3, x]); plt.title('Rise'); plt.show()"
).results
assert base64.b64decode(plot.png).startswith(b"\x89PNG")
assert (plot.chart.title, plot.chart.elements[0].points) == ("Rise", [(1, 3), (2, 41)])
sandbox.files.write("table.csv", "a,b\n1,x\n2,\n")
[table] = run("import pandas; pandas.read_csv('table.csv')").results
assert table.data == {"a": [1, 2], "b": ["x", None]} and "<table" in table.html

heard = []
slow = "import time; print('early', flush=True); time.sleep(3600)"
assert isinstance(refused(sandbox.run_code, code=slow, timeout=10, on_stdout=heard.append), TimeoutException)
assert heard[0].line.startswith("early")
assert run("x").text == "41"

sandbox.pause()
sandbox = Sandbox.connect(sandbox.sandbox_id, timeout=3600, request_timeout=900)
[child] = sandbox.fork()
assert run("x += 1; x", child).text == "42" and run("x").text == "41"
child.kill()

assert "no Jupyter kernel for cobol" in str(refused(sandbox.create_code_context, language="cobol"))
context = sandbox.create_code_context(cwd="/tmp", language="bash", request_timeout=900)
run("kept=yes", context=context)
assert "".join(run("echo $kept $PWD $OWN", context=context).logs.stdout).split() == ["yes", "/tmp", "sandbox"]
sandbox.restart_code_context(context)
assert "".join(run("echo ${kept-no}", context=context).logs.stdout).split() == ["no"]
assert [it.language for it in sandbox.list_code_contexts()] == ["python", "bash"]
sandbox.remove_code_context(context)
assert "not found" in str(refused(sandbox.run_code, code="1", context=context))

assert sandbox.run_code("import os; os._exit(1)").error.name == "KernelDied"
assert run("'x' in globals()").text == "False"
sandbox.kill()
print("done")
