"""Downloads and compiles the peers for an H100, into build/peers.zip: about 12 minutes on 2 cores.

    python -m benchmarks.bundle

Needs pip and nvcc 13 but no GPU. The machine that runs them needs Python 3.12, torch 2.11 for
CUDA 13, CuPy, Triton and nvcc, but no network. Wheels and compiled kernels are kept in
~/.cache/deepselect_cupy.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from . import frontend

CACHE = Path.home() / ".cache" / "deepselect_cupy"
ARCHIVE = Path(__file__).resolve().parents[1] / "build" / "peers.zip"
WHEELS = {
    "apache-tvm-ffi": "0.1.16",
    "flashinfer-python": "0.7.8",
    "flashlib": "0.4.0",
    "nvidia-curand": "10.4.0.35",
    "sgl-deep-gemm": "0.1.5",  # the last for torch 2.11
    "sglang": "1.0.1",
}
DEEPSELECT = "sglang/kernels/ops/attention/deep_select.py"
# What travels of each wheel.
PACKED = {
    "apache-tvm-ffi": ["tvm_ffi/**/*", "*.dist-info/*"],
    "flashinfer-python": [
        f"flashinfer/{p}.py" for p in ("*", "jit/**/*", "trace/**/*", "cute_dsl/availability")
    ],
    "flashlib": ["flashlib/**/*.py"],
    "sgl-deep-gemm": ["deep_gemm/**/*"],
    "sglang": [DEEPSELECT],
}
FLASHINFER = {
    "topk": ("cub_topk", "topk", "flashinfer_topk_binding"),
    "sampling": ("sampling", "renorm", "flashinfer_sampling_binding"),
}
ARCH = "-gencode=arch=compute_90a,code=sm_90a"


def unpacked(name: str) -> Path:
    pin = f"{name}=={WHEELS[name]}"
    root = CACHE / pin.replace("==", "-")
    if not root.exists():
        stage = root.with_name(root.name + ".part")
        platforms = [f"manylinux_2_{n}_x86_64" for n in (27, 28, 34)] + ["manylinux2014_x86_64"]
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        target = ["--python-version=3.12", *(f"--platform={p}" for p in platforms)]
        subprocess.run([*pip, *target, f"-d{stage}", pin], check=True)
        (wheel,) = stage.glob("*.whl")
        shutil.unpack_archive(wheel, stage, "zip")
        wheel.unlink()
        stage.rename(root)
    return root


def nvcc(name: str, flags: list[str], source: str = "") -> Path:
    """The cached output of one compiler run; `source` is the text of an extra input file."""
    key = repr((flags, source)).replace(str(CACHE), "")
    out = CACHE / "build" / hashlib.sha256(key.encode()).hexdigest()[:16] / name
    if not out.exists():
        start = time.monotonic()
        out.parent.mkdir(parents=True, exist_ok=True)
        if source:
            (unit := out.with_suffix(".cu")).write_text(source)
            flags = [*flags, str(unit)]
        subprocess.run(
            ["nvcc", ARCH, "-w", "-Xcompiler=-fPIC", *flags, "-o", f"{out}.part"], check=True
        )
        os.rename(f"{out}.part", out)
        print(f"built {name} in {time.monotonic() - start:.0f} s", flush=True)
    return out


def link_flags() -> list[str]:
    return [
        "-shared",
        "-cudart=shared",
        "-Xlinker=-s",
        f"-L{unpacked('apache-tvm-ffi')}/tvm_ffi/lib",
        "-ltvm_ffi",
    ]


def sglang_jobs(clusters8: int, clusters16: int) -> list[tuple[str, list[str], str]]:
    jit = unpacked("sglang") / "sglang/kernels/jit"
    cutlass = unpacked("flashinfer-python") / "flashinfer/data/cutlass"
    base = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", "-DSGL_CUDA_ARCH=900", *link_flags()]
    base += [f"-I{jit}/include", f"-I{jit}/csrc", f"-I{unpacked('apache-tvm-ffi')}/tvm_ffi/include"]
    jobs = {}

    def add(name: str, header: str, exports: list[tuple[str, str]], flags: list[str]) -> None:
        lines = [f"#include <{h}>" for h in ("tvm/ffi/function.h", header)] + ["namespace sglang {"]
        lines += [
            f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({export}, ({symbol}));" for export, symbol in exports
        ]
        jobs[name] = (f"{name}.so", base + flags, "\n".join([*lines, "}\n"]))

    def request(*_: str, **spec: Any) -> None:
        paths = [*spec["extra_include_paths"], cutlass / "include", cutlass / "tools/util/include"]
        flags = spec["extra_cuda_cflags"] + [f"-I{path}" for path in paths]
        add(
            frontend.library_name(spec["cuda_wrappers"]),
            spec["cuda_files"][0],
            spec["cuda_wrappers"],
            flags,
        )

    add("occupancy", "occupancy/cluster_probe.cuh", [("clusters", "get_max_active_clusters")], [])
    add(
        "sglang_small",
        "deepseek_v4/topk_bf16_small.cuh",
        [("topk", "TopKBF16Kernel<true>::transform")],
        [],
    )
    entries = {"plan": "plan", "paged": "transform_paged", "ragged": "transform_ragged"}
    exports = [(name, f"TopKKernel<true>::{symbol}") for name, symbol in entries.items()]
    limits = [f"-DSGL_TOPK_V2_MAX_C8_OCC2={clusters8}", f"-DSGL_TOPK_V2_MAX_C16_OCC1={clusters16}"]
    for mode in (1, 2):
        for dtype, define in (("float32", []), ("bfloat16", ["-DSGL_TOPK_SCORE_BF16"])):
            flags = [f"-DSGL_TOPK_MODE={mode}", "-Xptxas=--split-compile=0", *limits, *define]
            add(f"sglang_v2_{mode}_{dtype}", "deepseek_v4/topk_v2.cuh", exports, flags)

    torch = SimpleNamespace(**{t: f"torch.{t}" for t in ("bfloat16", "float32", "int32", "int64")})
    module = frontend.deepselect(
        unpacked("sglang") / DEEPSELECT, torch, request, lambda size, occupancy: 132 // size
    )
    for dtype, ordered in ((torch.bfloat16, False), (torch.float32, False), (torch.float32, True)):
        for k in (512, 1024, 4096):
            module._precompile(
                dtype=dtype,
                topk=k,
                sorted=ordered,
                indices_type=torch.int64 if ordered else torch.int32,
                sorted_index=False,
                return_value=ordered,
                page_transform=False,
            )
    return list(jobs.values())


def pruned(source: str) -> str:
    """FlashInfer's CUB unit without the nine tenths of its kernels that peers.py never reaches:
    those for tie-breaks, row starts and page tables (the first two dtype switches)."""
    source = re.sub(
        r"if \((tie_break == \d|row_starts != nullptr)\)", "if constexpr (false)", source
    )
    return "#define SKIP(...)\n" + re.sub(r"DISPATCH_DLPACK_DTYPE\w+", "SKIP", source, count=2)


def flashinfer_jobs(*units: str) -> list[tuple[str, list[str], str]]:
    data = unpacked("flashinfer-python") / "flashinfer/data"
    flags = ["-c", "-std=c++17", "-O3", "-DNDEBUG", "-use_fast_math", "--expt-relaxed-constexpr"]
    flags += [
        "-static-global-template-stub=false",
        "-Xfatbin=-compress-all",
        "--compress-mode=size",
    ]
    flags += [
        f"-DFLASHINFER_ENABLE_{t}"
        for t in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2", "FP8_E8M0", "FP4_E2M1")
    ]
    folders = ["cccl/cub", "cccl/libcudacxx/include", "cccl/thrust", "include", "csrc"]
    folders += ["cutlass/include", "spdlog/include"]
    flags += [f"-I{data / folder}" for folder in folders]
    flags += [
        f"-I{unpacked('apache-tvm-ffi')}/tvm_ffi/include",
        f"-I{unpacked('nvidia-curand')}/nvidia/cu13/include",
    ]
    sources = {unit: (data / "csrc" / f"{unit}.cu").read_text() for unit in units}
    return [
        (f"{unit}.o", flags, pruned(text) if unit == "cub_topk" else text)
        for unit, text in sources.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--clusters",
        type=int,
        nargs=2,
        default=[30, 7],
        help="how many clusters of 8 and of 16 blocks fit, which sglang_v2 compiles in",
    )
    args = parser.parse_args()

    files: dict[str, Path] = {}
    for name, patterns in PACKED.items():
        root = unpacked(name)
        files |= {
            str(p.relative_to(root)): p
            for pattern in patterns
            for p in root.glob(pattern)
            if p.is_file()
        }
    del files["flashinfer/__init__.py"]  # it would import the rest of the library

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        objects = {
            name: [pool.submit(nvcc, *j) for j in flashinfer_jobs(*units)]
            for name, units in FLASHINFER.items()
        }
        for library in pool.map(lambda job: nvcc(*job), sglang_jobs(*args.clusters)):
            files[f"lib/{library.name}"] = library
    for name, parts in objects.items():
        library = nvcc(f"{name}.so", [*(str(part.result()) for part in parts), *link_flags()])
        files[f"flashinfer/data/aot/{name}/{name}.so"] = library

    ARCHIVE.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
        archive.writestr(zipfile.ZipInfo("flashinfer/__init__.py"), "")
        archive.writestr(zipfile.ZipInfo("clusters.json"), json.dumps(args.clusters))


if __name__ == "__main__":
    main()
