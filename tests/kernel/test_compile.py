"""NVRTC needs no GPU, so every kernel is compiled wherever the tests run."""

import itertools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from cuda.bindings import nvrtc

from blockq_kernels.epilogue import FUNCTIONS, GATED_SILU, IDENTITY, Epilogue
from blockq_kernels.experts import ExpertsLayout
from blockq_kernels.format import Format
from blockq_kernels.heuristics.linear import choose_tiling
from blockq_kernels.heuristics.moe import choose_tilings
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.layout import Layout
from blockq_kernels.ops.add_norm import add_norm_variant
from blockq_kernels.ops.embedding import embedding_variant
from blockq_kernels.ops.launch import gemm_variant, reorder_variant
from blockq_kernels.ops.linear import linear_variants
from blockq_kernels.ops.linear_norm_linear import sharing_variants
from blockq_kernels.ops.moe import moe_variants
from blockq_kernels.ops.rope import rope_variant
from blockq_kernels.ops.router import router_variant
from blockq_kernels.rope import Rope
from blockq_kernels.router import Router
from blockq_kernels.runtime import jit
from blockq_kernels.runtime.device import Gpu, require_supported
from support.matrices import CARDS, FORMATS, RARER_CODES, format_of

SHAPES = [(4096, 4096), (101, 1001), (49152, 576), (1, 1)]
SMALL = embedding_variant(Layout(16, 64, Format(4, 32, True), torch.bfloat16))
FOR_HOPPER = {"persistent_gemm", "moe_scatter", "linear_add", "normed_linear", "rope", "router"}
ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKQ_CACHE_DIR", str(tmp_path))


def experts_layout(turn, codes=None):
    bits, dtype, symmetric, block_size = FORMATS[turn * 11]
    epilogue = Epilogue(FUNCTIONS[(turn + 1) % len(FUNCTIONS)], gated=turn != 4)
    up = Layout(
        200 * epilogue.branches, 1100, format_of(codes or bits, block_size, symmetric), dtype
    )
    return ExpertsLayout(
        up, replace(up, rows=1100, columns=200), epilogue, turn + 1, reordered=True
    )


def experts_variants(layout, target):
    return moe_variants(layout, 128, choose_tilings(layout, CARDS[target]), layout.up.scale_dtype)


def every_variant(target, formats, experts):
    gpu, variants = CARDS[target], []
    for shape, (bits, dtype, symmetric, block_size) in zip(itertools.cycle(SHAPES), formats):
        layout = Layout(*shape, format_of(bits, block_size, symmetric), dtype)
        variants += [*linear_variants(layout, gpu, dtype), embedding_variant(layout)]
    plain = replace(layout, rows=4096)
    corrected = replace(plain, format=replace(plain.format, rank=8, kind="int"))
    variants += [*linear_variants(corrected, gpu, dtype)[-2:], embedding_variant(corrected)]
    variants += [
        linear_variants(plain, gpu, dtype, GATED_SILU)[0],
        add_norm_variant(576, dtype, 1e-5),
    ]
    if gpu.has_wgmma:
        wide = replace(plain, columns=4096, scale_dtype=torch.bfloat16)
        variants += [
            *sharing_variants(wide, wide, GATED_SILU, 1e-5, gpu),
            rope_variant(Rope(4, 2, 96, 48, False, epsilon=1e-6), dtype, True, True),
            router_variant(Router(256, 7168, 8, False, True, True, 8, 4), dtype),
        ]
    return [*variants, *experts_variants(experts, target).values(), *int8_variants(target, experts)]


def int8_variants(target, layout):
    """A layer of experts, and its first matrix as a linear layer."""
    layout, gpu, dtype = layout.at(8), CARDS[target], layout.up.scale_dtype
    experts = moe_variants(layout, 128, choose_tilings(layout, gpu, 8), dtype).values()
    linears = linear_variants(replace(layout.up, rows=6144), gpu, dtype, activation_bits=8)
    variants = [*experts, *linears, add_norm_variant(576, dtype, 1e-5, 32)]
    return [
        v
        for v in variants
        if {("kActivationBits", 8), ("kRotatedRun", 32), ("kRotatedRun", 16)} & {*v.constants}
    ]


def assert_every_kernel_compiles_and_fits(variants, target):
    assert max(variant.shared_bytes for variant in variants) <= CARDS[target].shared_bytes
    kernels = {name.removesuffix(".cu") for name in jit._sources() if name.endswith(".cu")}
    absent = set() if CARDS[target].has_wgmma else FOR_HOPPER
    assert {variant.name for variant in variants} == kernels - absent
    with ThreadPoolExecutor() as pool:
        assert all(
            i.startswith(ELF) for i in pool.map(jit.build, variants, itertools.repeat(target))
        )


@pytest.mark.parametrize(
    ("turn", "bits"),
    [
        *enumerate((2, 2, 4, 4, 8, 8, "nvfp4", 5)),
        *(
            pytest.param(turn, codes, marks=pytest.mark.slow)
            for turn in range(4)
            for codes in RARER_CODES
        ),
    ],
)
def test_each_kernel_compiles_at_each_width(turn, bits):
    """One variant of each kernel on each of its main loops."""
    target, experts = ("sm_80", "sm_90a")[turn % 2], experts_layout(turn, bits)
    formats = [(bits, experts.up.scale_dtype, False, 32)]
    variants = reversed(every_variant(target, formats, experts))
    kinds = {(v.name, v.headers, ("kActivationBits", 8) in v.constants): v for v in variants}
    assert_every_kernel_compiles_and_fits(kinds.values(), target)


@pytest.mark.slow
@pytest.mark.parametrize(("turn", "target"), list(enumerate(CARDS)))
def test_every_kernel_compiles_and_fits(turn, target):
    """The formats are dealt out in turn, so each card gets each width in each type."""
    variants = every_variant(target, FORMATS[turn :: len(CARDS)], experts_layout(turn))
    assert_every_kernel_compiles_and_fits(set(variants), target)


def report_on(variant, target):
    """That of ptxas. It says nothing of a kernel that comes from NVRTC's own cache."""
    program, options = jit._recipe(variant, target)
    options += ["--ptxas-options=-v"] + ["--no-cache"] * (nvrtc.nvrtcVersion()[1:] >= (12, 9))
    return jit._compile(program, options, ptx=False)[1]


def assert_runs_freely(variant):
    report = report_on(variant, "sm_90a")
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report


def barriers_of(variant, target):
    return int(re.search(r"used (\d+) barriers", report_on(variant, target))[1])


@pytest.mark.parametrize(
    "codes", [4, *(pytest.param(codes, marks=pytest.mark.slow) for codes in RARER_CODES)]
)
@pytest.mark.parametrize(
    ("tokens", "epilogue", "bits"),
    [(192, IDENTITY, 8), (4096, GATED_SILU, 8), (4096, IDENTITY, 16)],
)
def test_a_large_batch_neither_spills_nor_serializes_its_wgmmas(tokens, epilogue, bits, codes):
    layout = Layout(6144, 4096, format_of(codes), torch.bfloat16, bits)
    tiling = choose_tiling(layout, tokens, CARDS["sm_90a"], epilogue, bits)
    assert_runs_freely(gemm_variant("linear", layout, tiling, torch.bfloat16, epilogue))


@pytest.mark.parametrize(
    "codes", [4, *(pytest.param(codes, marks=pytest.mark.slow) for codes in (2, 8, *RARER_CODES))]
)
@pytest.mark.parametrize("name", ["moe_up", "moe_down"])
@pytest.mark.parametrize("size", [160, 256])
def test_nor_does_a_large_group_of_routes(size, name, codes):
    up = Layout(5760, 2880, format_of(codes), torch.bfloat16)
    layout = ExpertsLayout(up, replace(up, rows=2880), GATED_SILU, 4)
    assert_runs_freely(experts_variants(layout, "sm_90a")[name, size])


@pytest.mark.parametrize(
    ("target", "tiling", "barriers"),
    [
        ("sm_120", Tiling(8, 2, 1, 8, 3), 1),
        ("sm_120", Tiling(64, 2, 4, 1, 3), 1),
        ("sm_120", Tiling(16, 2, 2, 2, 3), 3),
        ("sm_120", Tiling(32, 2, 2, 4, 3), 5),
        ("sm_89", Tiling(16, 2, 2, 3, 3), 4),
        ("sm_90a", Tiling(16, 2, 2, 8, 3), 9),
        ("sm_90a", Tiling(64, 2, 4, 1, 4, wgmma=True), 2),
    ],
)
def test_a_block_claims_only_the_barriers_that_it_uses(target, tiling, barriers):
    """The 24 of an SM120 multiprocessor would hold one block that claimed all 16."""
    layout = Layout(4096, 4096, Format(4, 32, False), torch.bfloat16)
    assert barriers_of(gemm_variant("linear", layout, tiling, torch.bfloat16), target) == barriers


@pytest.mark.slow
def test_barriers_leave_room_for_eight_blocks_of_experts():
    layout = experts_layout(1)
    variants = experts_variants(layout, "sm_120")
    assert max(barriers_of(variant, "sm_120") for variant in variants.values()) == 24 // 8


@pytest.mark.parametrize(
    "step", [("moe_up", 1), ("moe_up", 8), ("moe_up", 256), ("moe_down", 8), ("moe_down", 64)]
)
def test_a_kernel_whose_successor_reads_early_fences_before_it_lets_that_start(step):
    layout = experts_layout(1)
    variant = experts_variants(layout, "sm_90a")[step]
    ptx = jit.build(variant, "compute_90a").decode()
    order = " ".join(re.findall(r"griddepcontrol\.\w+|fence\.acq_rel\.gpu", ptx))
    assert "griddepcontrol.wait fence.acq_rel.gpu griddepcontrol.launch_dependents" in order


@pytest.mark.parametrize("columns", [50688, 50689, pytest.param(131072, marks=pytest.mark.slow)])
def test_a_column_order_of_any_length_fits_the_smallest_card(columns):
    variant = reorder_variant(
        Layout(16, columns, Format(4, 32, True, reordered=True), torch.bfloat16)
    )
    assert variant.shared_bytes <= CARDS["sm_86"].shared_bytes
    assert jit.build(variant, "sm_86").startswith(ELF)


@pytest.mark.parametrize(
    ("capability", "target"),
    [
        ((8, 9), "sm_89"),
        ((9, 0), "sm_90a"),
        ((9, 5), "compute_90"),
        ((10, 7), "compute_100"),
        ((12, 0), "sm_120"),
        ((14, 0), "compute_120"),
    ],
)
def test_a_card_that_nvrtc_does_not_know_gets_the_nearest_older_ptx(
    monkeypatch, capability, target
):
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [80, 89, 90, 100, 120]))
    monkeypatch.setattr(jit, "describe", lambda index: Gpu(capability, 100, 99 << 10))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    assert jit._target(0) == target


def test_the_ptx_for_a_future_card_waits_for_its_predecessor(monkeypatch):
    monkeypatch.setattr(jit, "describe", lambda index: Gpu((99, 0), 100, 99 << 10))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (99, 0))
    assert b"griddepcontrol.wait" in jit.build(SMALL, jit._target(0))


def test_a_second_build_comes_from_the_disk(monkeypatch):
    image = jit.build(SMALL, "sm_90")
    monkeypatch.setattr(jit, "_compile", lambda *_, **__: pytest.fail("compiled again"))
    assert jit.build(SMALL, "sm_90") == image


def test_the_cache_tells_targets_constants_and_sources_apart(tmp_path, monkeypatch):
    jit.build(SMALL, "sm_90")
    jit.build(SMALL, "sm_80")
    jit.build(replace(SMALL, constants=(*SMALL.constants, ("kUnused", 1))), "sm_90")
    edited = jit._sources() | {"ptx/sm80.cuh": jit._sources()["ptx/sm80.cuh"] + b"\n"}
    monkeypatch.setattr(jit, "_sources", lambda: edited)
    jit.build(SMALL, "sm_90")
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.slow
def test_processes_that_race_leave_one_whole_file(tmp_path):
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        images = set(pool.map(jit.build, [SMALL] * 12, ["sm_90"] * 12))
    (stored,) = tmp_path.iterdir()
    (image,) = images
    assert stored.read_bytes().endswith(image)


DAMAGES = {
    "cut short": lambda path, whole, other: path.write_bytes(whole[:1000]),
    "empty": lambda path, whole, other: path.touch(),
    "half zeros": lambda path, whole, other: path.write_bytes(
        whole[:2000].ljust(len(whole), b"\0")
    ),
    "another kernel's": lambda path, whole, other: path.write_bytes(other),
    "a link to itself": lambda path, whole, other: path.symlink_to(path),
    "a pipe": lambda path, whole, other: os.mkfifo(path),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_replaced(tmp_path, damage):
    image = jit.build(SMALL, "sm_90")
    (stored,) = tmp_path.iterdir()
    jit.build(SMALL, "sm_80")
    (other,) = set(tmp_path.iterdir()) - {stored}
    whole = stored.read_bytes()
    stored.unlink()
    DAMAGES[damage](stored, whole, other.read_bytes())
    assert jit.build(SMALL, "sm_90") == image
    assert stored.read_bytes() == whole


def test_a_file_that_may_not_be_read_is_compiled_again(monkeypatch):
    image = jit.build(SMALL, "sm_90")
    # File modes would not stop root.
    monkeypatch.setattr(Path, "read_bytes", denied := Mock(side_effect=PermissionError))
    assert jit.build(SMALL, "sm_90") == image
    denied.assert_called_once()


def test_an_entry_that_cannot_be_replaced_costs_only_a_warning(tmp_path):
    image = jit.build(SMALL, "sm_90")
    (stored,) = tmp_path.iterdir()
    stored.unlink()
    stored.mkdir()
    with pytest.warns(UserWarning, match="Is a directory"):
        assert jit.build(SMALL, "sm_90") == image
    assert list(tmp_path.iterdir()) == [stored]


def test_an_unwritable_cache_names_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BLOCKQ_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="Set BLOCKQ_CACHE_DIR"):
        assert jit.build(SMALL, "sm_90").startswith(ELF)


def test_a_failed_build_shows_the_compilers_message_and_stores_nothing(tmp_path):
    constants = dict(SMALL.constants) | {"kStripBytes": 32}
    with pytest.raises(RuntimeError, match=r"layout\.py disagrees"):
        jit.build(replace(SMALL, constants=tuple(constants.items())), "sm_90")
    assert not list(tmp_path.iterdir())


def test_old_cards_and_float32_are_refused():
    with pytest.raises(ValueError, match=r"needs an SM80.*this one is SM75"):
        require_supported((7, 5), torch.float16)
    with pytest.raises(ValueError, match="--dtype bfloat16"):
        require_supported((9, 0), torch.float32)
