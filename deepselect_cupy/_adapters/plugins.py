"""The entry points that vLLM and SGLang call at start-up. `DEEPSELECT` says what they replace."""

import importlib
import importlib.metadata
import logging
import os

from .hooks import Hook

_PARTS = ("topk", "sampler")


def _parts() -> list[str]:
    names = os.environ.get("DEEPSELECT", "").replace(",", " ").split()
    if unknown := set(names) - {*_PARTS, "all"}:
        raise ValueError(f"DEEPSELECT lists {min(unknown)!r}; it may list topk, sampler or all")
    return [part for part in _PARTS if part in names or "all" in names]


def _switch_on(engine: str) -> None:
    if not (parts := _parts()):
        return
    adapter = importlib.import_module(f"{__package__}.{engine}")
    hooks: list[Hook] = [hook for part in parts for hook in adapter.HOOKS[part]]
    library = f"{engine} {importlib.metadata.version(engine)}"
    for hook in hooks:
        hook.check(library)
    if replaced := [hook.name for hook in hooks if hook.install(adapter.register)]:
        # The engines show only what goes to loggers under their own.
        logger = logging.getLogger(f"{engine}.deepselect_cupy")
        logger.warning("deepselect_cupy replaced %s in %s", ", ".join(replaced), library)


def vllm() -> None:
    _switch_on("vllm")


def sglang() -> None:
    try:
        _switch_on("sglang")
    except Exception as error:  # which SGLang's loader would log, and then start without us
        raise SystemExit(f"{type(error).__name__}: {error}") from error
