"""The examples of the manual, the docstrings and examples/ run, and the links lead somewhere."""

import doctest
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import NO_GPU

import deepselect_cupy as ds
from deepselect_cupy._cli import main as _main
from deepselect_cupy._cli import warmup as _warmup

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCKS = [
    pytest.param(code, id=page.name, marks=[pytest.mark.gpu] * ('"cuda"' in code))
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]
COMMANDS = [
    line
    for page in PAGES
    for line in re.findall(r"^deepselect (.*)", page.read_text("utf-8"), re.M)
]
MODULES = ["", ".array_api", ".distributed", ".torch", ".jax", ".transformers"]


def _needs_its_frameworks(code):
    for module in re.findall(r"\b(?:import|from) (torch|jax|transformers)\b", code):
        pytest.importorskip(module)


@pytest.mark.parametrize("code", BLOCKS)
def test_code_block(code):
    _needs_its_frameworks(code)
    exec(code, {})


@pytest.mark.parametrize("line", COMMANDS)
def test_command(line, tmp_path, monkeypatch):
    """`warmup` would compile for minutes, so only its flags are checked."""
    monkeypatch.chdir(tmp_path)
    np.save("mine.npy", np.random.default_rng(0).standard_normal((2, 5000), np.float32))
    if "--plot" in line:
        pytest.importorskip("matplotlib")
    with mock.patch.object(_warmup, "run", return_value=0):
        assert _main.main(shlex.split(line, comments=True)) == 0


@pytest.mark.parametrize("name", MODULES)
def test_every_public_function_has_an_example(name):
    module = pytest.importorskip(f"deepselect_cupy{name}")
    for public in map(vars(module).get, module.__all__):
        if inspect.isfunction(public) or public is ds.Index:
            _needs_its_frameworks(public.__doc__)
            names, title = {"np": np, "ds": ds}, f"{module.__name__}.{public.__name__}"
            example = doctest.DocTestParser().get_doctest(public.__doc__, names, title, None, 0)
            failed, attempted = doctest.DocTestRunner().run(example)
            assert attempted and not failed, title


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(path, id=path.name, marks=[] if NO_GPU else [pytest.mark.gpu])
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_script(script):
    _needs_its_frameworks(script.read_text())
    subprocess.run([sys.executable, "-m", f"examples.{script.stem}"], cwd=ROOT, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        anchors = [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
        assert anchor in anchors, f"{file}#{anchor}"
