"""The examples in the manual run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = [
    pytest.param(code, id=page.name, marks=[pytest.mark.gpu] * ('"cuda"' in code))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for code in re.findall(r"```python\n(import .*?)```", page.read_text("utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    for module in re.findall(r"^(?:import|from) (torch|jax|transformers)", code, re.MULTILINE):
        pytest.importorskip(module)
    exec(code, {})
