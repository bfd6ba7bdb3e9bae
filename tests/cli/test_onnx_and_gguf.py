"""Models as they are exported for inference."""

import hashlib

import ml_dtypes
import numpy as np
import pytest

import arraycheck as ac

from support.checkpoints import (
    INF,
    NAN,
    assert_every_cut_is_refused,
    assert_holds,
    assert_refused,
    replace_value,
    small_blocks,  # noqa: F401
    weights,
)
from support.command import arraycheck, scanned

pytestmark = pytest.mark.needs("exported")


def graph_of(arrays, nodes=(), **more):
    from onnx import helper, numpy_helper

    tensors = [numpy_helper.from_array(x, name) for name, x in arrays.items()]
    return helper.make_graph(nodes, "graph", [], [], tensors, **more)


def save_onnx(path, graph, functions=(), **options):
    import onnx

    onnx.save(onnx.helper.make_model(graph, functions=functions), path, **options)
    return path


@pytest.mark.parametrize("nan_at", [None, (70, 5)], ids=["sound", "nan"])
@pytest.mark.parametrize(
    "options",
    [{}, {"location": "weights.bin"}, {"all_tensors_to_one_file": False}],
    ids=["inside", "external", "file each"],
)
def test_onnx(tmp_path, monkeypatch, nan_at, options):
    monkeypatch.setattr("arraycheck.files.stored.BLOCK_BYTES", 3001)
    x = weights(131, 129, nan_at=nan_at)
    arrays = {"w": x, "small": x[70, :9], "none": x[:0], "complex": x * 1j, "mask": x > 0}
    for name in "float16 bfloat16 float8_e4m3fn float6_e2m3fn float4_e2m1fn int4 uint2".split():
        arrays[name] = np.abs(weights(131, 129) / 1.5).astype(getattr(ml_dtypes, name, name))
    save_onnx(tmp_path / "m.onnx", graph_of(arrays), save_as_external_data=bool(options), **options)
    assert_holds(tmp_path, arrays)
    done = arraycheck("scan", *tmp_path.iterdir())  # as a shell's * gives them
    assert (done.err, "passed over" in done.out) == ("", False)


def test_onnx_numbers_are_found_wherever_they_are(tmp_path):
    from onnx import TensorProto, helper, numpy_helper

    x = weights(2000, nan_at=7)
    tensor, node = numpy_helper.from_array(x, "values"), helper.make_node
    branches = {"then_branch": graph_of({"w": x}), "else_branch": graph_of({"w": x[:9]})}
    nodes = [
        node("Constant", [], ["constant"], value=tensor),
        node("If", ["c"], ["y"], "if", **branches),
        node("LinearRegressor", ["x"], ["z"], "linear", coefficients=x.tolist()),
    ]
    indices = numpy_helper.from_array(np.arange(2000))
    sparse = helper.make_sparse_tensor(tensor, indices, [9999])
    graph = graph_of({}, nodes, sparse_initializer=[sparse])
    for kind in ("FLOAT", "DOUBLE", "FLOAT16"):  # in typed fields, and not as raw data
        graph.initializer.append(helper.make_tensor(kind, getattr(TensorProto, kind), [2000], x))
    function = helper.make_function("own", "block", [], [], nodes[:1], [])
    status, rows = scanned(save_onnx(tmp_path / "m.onnx", graph, [function]))
    names = """FLOAT DOUBLE FLOAT16 values constant if.then_branch.w if.else_branch.w
        linear.coefficients block.constant"""
    found = {name: row["first_bad"] for name, row in rows.items()}
    assert (status, found) == (1, {name: [7] for name in names.split()})


def test_the_infinity_of_an_onnx_mask_is_no_finding(tmp_path):
    from onnx import helper, numpy_helper

    def status(literal=-INF, user="Where"):
        value = numpy_helper.from_array(np.float32(literal))
        nodes = [
            helper.make_node("Constant", [], ["filling"], value=value),
            helper.make_node(user, ["x", "folded"], ["y"]),
        ]
        graph = graph_of({"w": weights(3), "folded": np.float32([-INF])}, nodes)
        return scanned(save_onnx(tmp_path / "m.onnx", graph))[0]

    assert (status(), status(literal=NAN), status(user="Mul")) == (0, 1, 1)


def test_an_onnx_model_that_is_incomplete(tmp_path):
    import onnx

    x = weights(50, 50)
    assert_every_cut_is_refused(save_onnx(tmp_path / "m.onnx", graph_of({"w": x, "b": x[0]})))
    with (tmp_path / "m.onnx").open("ab") as file:
        file.write(b"\xfa\x07\x90\x4e" + x.tobytes())  # field 127, of 10,000 bytes
    assert_refused(tmp_path / "m.onnx", "10,000 bytes in a field")
    options = {"save_as_external_data": True, "location": "m.onnx_data"}
    path, data = (
        save_onnx(tmp_path / "m.onnx", graph_of({"w": x}), **options),
        tmp_path / "m.onnx_data",
    )
    assert_every_cut_is_refused(data, path, steps=4)

    model = onnx.load(path, load_external_data=False)
    notes = model.graph.initializer[0].external_data
    notes.add(key="checksum", value=hashlib.sha1(data.read_bytes()).hexdigest())
    path.write_bytes(model.SerializeToString())
    assert_holds(path, {"w": x})
    replace_value(data, x[3, 3], 1)
    assert_refused(path, "m.onnx_data has the wrong SHA-1")
    data.unlink()
    assert_refused(path, "its external data is missing: m.onnx_data")
    notes[0].value = "../outside"
    path.write_bytes(model.SerializeToString())
    assert_refused(path, "no file of its directory")


def save_gguf(path, tensors, alignment=None, tokens=("a", "", "語"), **options):
    """Write arrays, or pairs of quantized bytes and their type."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0, -INF, 1.0])
    writer.add_array("nested", [[1, 2], [3]])
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("nan_at", [None, (3, 1, 4)], ids=["sound", "nan"])
@pytest.mark.parametrize(("order", "alignment"), [("LITTLE", None), ("LITTLE", 256), ("BIG", None)])
def test_gguf(tmp_path, nan_at, order, alignment):
    import gguf

    x = weights(5, 3, 7, nan_at=nan_at)
    arrays = {"f32": x, "f16": x.astype("f2"), "f64": x.astype("f8"), "i16": np.int16([1, 2, 3])}
    path = save_gguf(tmp_path / "m.gguf", arrays, alignment, endianess=gguf.GGUFEndian[order])
    assert_holds(path, arrays)
    assert_holds(save_gguf(path, arrays, tokens=[str(n) for n in range(20_000)]), arrays)


QUANTIZED = """Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S
    IQ3_XXS IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0""".split()


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_gguf_block_is_bad_just_where_the_library_decodes_nan_or_inf(tmp_path, monkeypatch, name):
    """One float16 in 32 is not finite, so random bytes put such a scale at every possible place."""
    import gguf

    monkeypatch.setattr("arraycheck.files.stored.BLOCK_BYTES", 20_000)
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(0).integers(0, 256, (900, gguf.GGML_QUANT_SIZES[kind][1]), "u1")
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
    is_bad = ~np.isfinite(values).all(axis=1)
    assert is_bad.sum() > 15
    sound = blocks[~is_bad][:600].reshape(200, -1)
    tensors = {"sound": (sound, kind)}
    for number, block in enumerate(blocks[is_bad]):
        tensors[f"bad{number}"] = (
            np.vstack([sound[:2], np.append(sound[2, block.size :], block)]),
            kind,
        )
    status, rows = scanned(path := save_gguf(tmp_path / "m.gguf", tensors))
    assert (status, rows.pop("sound.scales")["ok"]) == (1, True)
    assert [row["first_bad"][:2] for row in rows.values()] == [[2, 2]] * is_bad.sum()
    comparison = ac.compare(path, {"sound": gguf.dequantize(sound, kind)})
    assert [row.difference for row in comparison.rows if row.b is not None] == [0]


def test_gguf_as_the_library_quantizes_it(tmp_path):
    import gguf

    x, kinds = weights(6, 64), gguf.GGMLQuantizationType
    tensors = {n: (gguf.quantize(x, kinds[n]), kinds[n]) for n in ("Q8_0", "MXFP4", "BF16")}
    tensors["NVFP4"] = (np.full((6, 36), 0x38, np.uint8), kinds.NVFP4)
    status, rows = scanned(sound := save_gguf(tmp_path / "a.gguf", tensors))
    assert (status, rows["BF16"]["dtype"], rows["Q8_0.scales"]["shape"]) == (0, "bfloat16", [6, 2])
    assert rows["Q8_0.scales"]["max"] == np.float16(np.abs(x).max() / 127)
    assert list(scanned(sound, "--include", "Q8_0", "--include", "MX*.scales")[1]) == [
        "Q8_0.scales",
        "MXFP4.scales",
    ]
    assert scanned(sound, "--fits", "float16")[1]["Q8_0"]["shape"] == [6, 64]

    tensors["Q8_0"][0][1, 9] ^= 0x40  # the scales are as before
    assert ac.compare(sound, save_gguf(tmp_path / "b.gguf", tensors), rtol=0).first.worst == (1, 7)
    x[4, 40] = NAN
    with np.errstate(all="ignore"):
        tensors["Q8_0"] = (gguf.quantize(x, kinds.Q8_0), kinds.Q8_0)
    tensors["MXFP4"][0][4, 17], tensors["NVFP4"][0][4, 3] = 0xFF, 0x7F
    rows = scanned(save_gguf(tmp_path / "b.gguf", tensors))[1]
    assert [row["first_bad"] for row in rows.values()] == [[4, 1], [4, 1], None, [4, 0, 3]]


def test_a_gguf_model_that_is_incomplete(tmp_path, monkeypatch):
    import gguf

    tensors = {"a": weights(8), "b": weights(16, dtype="f2")}
    path = save_gguf(tmp_path / "m.gguf", tensors)
    assert_every_cut_is_refused(path, steps=300)
    content = path.read_bytes()
    path.write_bytes(content * 2)
    assert_refused(path, "past its last tensor")
    path.write_bytes(content[:16] + b"\xff" * 8 + content[24:])
    assert_refused(path, "m.gguf")

    (folder := tmp_path / "split").mkdir()
    save_gguf(folder / "m.gguf", tensors, split_max_tensors=1)
    assert_holds(folder, tensors)
    with monkeypatch.context() as patch:
        patch.delitem(gguf.GGML_QUANT_SIZES, gguf.GGMLQuantizationType.F16)
        assert_refused(folder, "tensor 'b': its type 1 is not known")
    (folder / "m-00002-of-00002.gguf").unlink()
    assert_refused(folder, "m-00002-of-00002.gguf: this shard of the checkpoint is missing")
