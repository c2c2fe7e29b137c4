"""Each engine's own plugin loader, in a process of its own."""

import os
import subprocess
import sys

import pytest

LOAD = {
    "vllm": "from vllm.plugins import load_general_plugins as load",
    "sglang": "from sglang.srt.plugins import load_plugins as load",
}
HOOK = {
    "vllm": "vllm.model_executor.layers.indexer_topk.SparseIndexerTopk.forward_prefill",
    "sglang": "sglang.srt.layers.attention.dsa.dsa_topk_backend.DSATopKBackend.topk_func",
}
VERSIONS = {"vllm": "vllm 0.35.0", "sglang": "sglang 1.0.1"}
pytestmark = pytest.mark.parametrize("engine", LOAD)


def _start(engine, parts, before="pass", after="pass"):
    code = f"{LOAD[engine]}; {before}; load(); {after}"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"DEEPSELECT": parts}, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    return done.returncode, done.stdout


def test_nothing_happens_unless_it_is_asked_for(engine):
    loaded = "import sys; print(*(m for m in sys.modules if 'cupy' in m))"
    status, output = _start(engine, "", after=loaded)
    modules = output.split()
    assert status == 0 and "deepselect_cupy._adapters.plugins" in modules
    assert not {"cupy", f"deepselect_cupy._adapters.{engine}", "replaced"} & set(modules)


def test_one_line_names_what_was_replaced(engine):
    again = f"from deepselect_cupy._adapters import plugins; plugins.{engine}()"
    status, output = _start(engine, "topk", after=again)
    (line,) = [line for line in output.splitlines() if "deepselect_cupy replaced" in line]
    assert status == 0 and VERSIONS[engine] in line and "Sampler" not in line


@pytest.mark.parametrize(
    ("change", "message"),
    [("delattr(T, n)", "it has no"), ("setattr(T, n, lambda self, x: x)", "takes (self, x)")],
)
def test_a_changed_hook_stops_the_start(engine, change, message):
    owner, name = HOOK[engine].rsplit(".", 1)
    find = f"import pkgutil; T, n = pkgutil.resolve_name({owner!r}), {name!r}"
    status, output = _start(engine, "all", f"{find}; {change}")
    assert status == 1 and f"cannot adapt {VERSIONS[engine]}" in output and message in output


def test_an_unknown_part_stops_the_start(engine):
    status, output = _start(engine, "topk,smapler")
    assert status == 1 and "DEEPSELECT lists 'smapler'" in output
