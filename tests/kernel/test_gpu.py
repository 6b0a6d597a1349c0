"""What only a GPU can show: real sizes, graphs, streams and older generations' code."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from blockq_kernels import PackedMatrix, dequantize, embedding, linear, pack
from blockq_kernels.format import WIDTHS
from blockq_kernels.ops.linear import prepare
from blockq_kernels.runtime import jit
from support.matrices import (
    HALF_TYPES,
    ODD_WIDTHS,
    TOKENS,
    assert_is_product,
    check_both_operators,
    randn,
    random_matrix,
)

pytestmark = pytest.mark.gpu


def activations(tokens, columns, seed=0):
    return randn(tokens, columns, dtype=torch.bfloat16, device="cuda", seed=seed)


@pytest.mark.parametrize(("bits", "symmetric"), [(2, False), (4, False), (4, True), (8, True)])
@pytest.mark.parametrize(
    ("rows", "columns"),
    [(2048, 8192), (4096, 4096), (6144, 2560), (12345, 1000), (28672, 4096), (49152, 576)],
)
def test_the_tilings_of_real_layers(rows, columns, bits, symmetric):
    check_both_operators(random_matrix(rows, columns, bits, symmetric=symmetric, device="cuda"))


@pytest.mark.parametrize("bits", ODD_WIDTHS)
@pytest.mark.parametrize(("rows", "columns"), [(2048, 8192), (12345, 1000)])
def test_the_tilings_of_the_odd_widths(rows, columns, bits):
    check_both_operators(random_matrix(rows, columns, bits, device="cuda"))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [*((203, 1111, dtype) for dtype in HALF_TYPES), (20000, 2048, torch.bfloat16)],
)
@pytest.mark.usefixtures("as_small_sm80")
def test_the_sm80_code_within_a_small_cards_shared_memory(bits, dtype, rows, columns):
    check_both_operators(random_matrix(rows, columns, bits, dtype=dtype, device="cuda"))


@pytest.mark.usefixtures("as_small_sm80")
def test_the_sm80_code_of_a_corrected_table():
    check_both_operators(random_matrix(333, 1101, symmetric=True, device="cuda", rank=8))


@pytest.mark.usefixtures("as_unknown_card")
def test_a_card_that_nvrtc_does_not_know():
    assert jit._target(0) == "compute_90"
    check_both_operators(random_matrix(3001, 1101, device="cuda"))


@pytest.mark.parametrize("columns", [50688, 53248, 70001])
@pytest.mark.usefixtures("as_small_sm80")
def test_a_column_order_longer_than_shared_memory(columns):
    matrix = random_matrix(40, columns, device="cuda", reordered=True)
    picks = torch.arange(columns - 1, 0, -211, device="cuda")
    x = torch.nn.functional.one_hot(picks, columns).bfloat16()
    assert torch.equal(linear(x, pack(matrix)), dequantize(matrix).T[picks])


def test_a_corrected_table_of_real_size():
    check_both_operators(random_matrix(49152, 576, symmetric=True, device="cuda", rank=8))


@pytest.mark.parametrize("tokens", [1, 16, 64, 400])
def test_graph_replays_equal_eager_calls(tokens):
    """Each kernel feeds the next, so one that read or wrote before its turn would show."""
    table = pack(random_matrix(5000, 1024, device="cuda", rank=8))
    layers = [pack(random_matrix(n, k, device="cuda")) for n, k in [(4096, 1024), (1024, 4096)]]
    ids = torch.zeros(tokens, dtype=torch.int64, device="cuda")

    def model(after_each):
        x = embedding(ids, table)
        for weight in [*layers * 4, table]:
            after_each()
            x = linear(x, weight)
        return x

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(lambda: None)
    for seed in range(10):
        ids.random_(5000, generator=torch.Generator("cuda").manual_seed(seed))
        graph.replay()
        assert torch.equal(logits, model(torch.cuda.synchronize))
        assert logits.isfinite().all()


def test_after_pack_nothing_compiles_or_synchronizes(monkeypatch):
    weight = pack(random_matrix(333, 777, device="cuda"))
    monkeypatch.setattr(jit, "load", lambda *_: pytest.fail("loaded a kernel after pack"))
    inputs = [activations(tokens, 777) for tokens in TOKENS]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails at any synchronization
        outputs = [linear(x, weight) for x in inputs]
    graph.replay()
    assert all(torch.equal(y, linear(x, weight)) for x, y in zip(inputs, outputs, strict=True))


def test_a_matrix_that_skipped_pack_is_refused_under_capture():
    on_cpu = pack(random_matrix(31, 136))
    weight, x = PackedMatrix(on_cpu.data.cuda(), on_cpu.layout), activations(1, 136)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = x * 2
        with pytest.raises(RuntimeError, match="before capturing"):
            linear(doubled, weight)


def test_a_new_thread_on_a_side_stream():
    weight, x = pack(random_matrix(500, 512, device="cuda")), activations(4, 512)
    expected = linear(x * 2, weight)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)  # a launch on any other stream would now run too early
            return linear(x * 2, weight).cpu()

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(work).result(), expected.cpu())


def test_the_last_rows_of_a_table_over_2_gib():
    tail = random_matrix(64, 4096, device="cuda")
    packed_tail = pack(tail)
    layout = replace(packed_tail.layout, rows=1 << 20)
    table = PackedMatrix(packed_tail.data.new_zeros(layout.shape), layout)
    table.data[-4:] = packed_tail.data
    prepare(table)
    assert table.data.nbytes > 1 << 31
    assert torch.equal(embedding(torch.arange(-64, 0, device="cuda"), table), dequantize(tail))
    for tokens in (1, 400):
        picks = torch.eye(tokens, 4096, dtype=torch.bfloat16, device="cuda")
        assert torch.equal(linear(picks, table)[:, -64:], dequantize(tail).T[:tokens])


def test_more_ids_than_a_grid_axis_or_an_int32_can_count():
    matrix = random_matrix(100, 4096, device="cuda")
    ids = torch.arange((1 << 19) + 100, device="cuda") % 100
    assert torch.equal(embedding(ids, pack(matrix))[-200:], dequantize(matrix)[ids[-200:]])


def test_float32_is_refused():
    with pytest.raises(ValueError, match="bfloat16 and float16 on a GPU"):
        pack(random_matrix(16, 64, dtype=torch.float32, device="cuda"))


@pytest.mark.usefixtures("as_small_sm80")
def test_pytorchs_cublas_settings_are_left_as_found():
    linear(activations(400, 64), pack(random_matrix(16, 64, device="cuda")))
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    assert not torch.backends.cuda.matmul.allow_fp16_accumulation


def test_more_tokens_than_a_grid_axis_or_an_int32_can_count():
    matrix = random_matrix(4096, 64, device="cuda")
    x = activations((1 << 19) + 100, 64)
    assert_is_product(linear(x, pack(matrix))[-200:], x[-200:], matrix)
