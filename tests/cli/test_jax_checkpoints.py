"""What Orbax, Flax and Keras write."""

import json
import shutil
import sys
import zipfile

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
    scan_in_a_process,
    small_blocks,  # noqa: F401
    weights,
)
from support.command import arraycheck, scanned

pytestmark = [pytest.mark.needs("flax"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
sound_and_not = pytest.mark.parametrize("nan_at", [None, (13, 2)], ids=["sound", "nan"])


def arrays(nan_at=None):
    return {
        "kernel": weights(16, 12, nan_at=nan_at),
        "linear/~/w": weights(7, dtype=ml_dtypes.bfloat16),
        "zeros": np.zeros((3, 2), np.float32),
        "count": np.int32([4]),
    }


def under(prefix, tree):
    return {f"{prefix}.{name}": x for name, x in tree.items()}


def save_with_orbax(path, tree, **layout):
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)).save(path, tree)
    return path


@sound_and_not
@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
@pytest.mark.parametrize("largest_chunk", [50, 5000], ids=["streamed", "whole"])
def test_orbax(tmp_path, monkeypatch, nan_at, use_ocdbt, use_zarr3, largest_chunk):
    import jax

    monkeypatch.setattr("arraycheck.files.stored.BLOCK_BYTES", largest_chunk)

    expected = arrays(nan_at) | {"kernel": weights(60, 50, nan_at=nan_at)}
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x", "y"))
    params = expected | {"kernel": jax.device_put(expected["kernel"], sharding)}
    tree = {"params": params, "layers": [None, np.ones(2)], "step": 3, "note": "words"}
    path = save_with_orbax(tmp_path / "step", tree, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    assert_holds(path, under("params", expected) | {"layers.1": np.ones(2), "step": 3})
    assert "passed over" not in arraycheck("scan", tmp_path).out


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_a_large_chunk_takes_little_memory(tmp_path, use_zarr3):
    x = np.ones(40_000_000, np.float32)
    x[-1] = NAN
    x[:9999] = weights(9999)  # or the chunk would be small enough to lie in the index
    done, megabytes = scan_in_a_process(
        save_with_orbax(tmp_path / "step", {"w": x}, use_zarr3=use_zarr3)
    )
    assert ("1 NaN, first at [39999999]" in done.stdout, megabytes < 150) == (True, True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_arrays_of_a_database_share_its_index(tmp_path):
    tree = {f"w{number}": weights(150) for number in range(500)}
    done, megabytes = scan_in_a_process(save_with_orbax(tmp_path / "step", tree))
    assert ("500 tensors" in done.stdout, megabytes < 150) == (True, True)


@pytest.mark.parametrize("use_zarr3", [True, False])
def test_a_streamed_chunk_that_is_cut_or_read_backwards(tmp_path, use_zarr3):
    x = weights(30, 40)
    path = save_with_orbax(tmp_path / "step", {"w": x}, use_ocdbt=False, use_zarr3=use_zarr3)
    assert_every_cut_is_refused(path / "w" / ("c/0/0" if use_zarr3 else "0.0"), path, steps=9)
    np.savez(tmp_path / "x.npz", w=np.asfortranarray(x * np.where(x == x[7, 9], 2, 1)))
    assert ac.compare(path, tmp_path / "x.npz").first.worst == (7, 9)  # which takes a second pass


def test_a_run_of_orbaxs_manager(tmp_path):
    import optax
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(tmp_path) as manager:
        for step, nan_at in enumerate([None, (1, 1)]):
            params = {"w": weights(3, 3, nan_at=nan_at)}
            state = {"params": params, "optimizer": optax.adam(0.1).init(params), "limit": INF}
            items = {"state": ocp.args.StandardSave(state), "config": ocp.args.JsonSave({"a": 1})}
            manager.save(step, args=ocp.args.Composite(**items))
    assert [scanned(tmp_path / step)[0] for step in ("0", "1", "")] == [0, 1, 1]
    findings = ac.compare(tmp_path / "0", tmp_path / "1").findings
    assert [(row.name, row.worst) for row in findings] == [("params.w", (1, 1))]
    (tmp_path / "0" / "state").rename(tmp_path / "0" / "state.orbax-checkpoint-tmp")
    assert_refused(
        tmp_path / "0", "has not finished saving", "state: this shard of the checkpoint is missing"
    )


def test_an_orbax_database_that_is_incomplete(tmp_path):
    path = save_with_orbax(tmp_path / "step", {"w": weights(100, 100)})
    data = max(path.glob("ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size)
    assert_every_cut_is_refused(path / "manifest.ocdbt", path, steps=4)
    data.write_bytes(data.read_bytes()[:30_000])
    assert_refused(path, f"{data.name} is truncated")
    data.unlink()
    assert_refused(path, f"{data.name} is missing")
    (path / "manifest.ocdbt").unlink()
    assert_refused(path, "manifest.ocdbt is missing")


def test_every_level_of_a_databases_index_is_followed(tmp_path):
    import tensorstore

    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 1}
    spec = {"driver": "ocdbt", "base": f"{tmp_path.as_uri()}/", "config": config}
    store = tensorstore.KvStore.open(spec).result()
    expected = {f"w{n}": weights(n + 1) for n in range(12)}
    for name, x in expected.items():
        spec = {"driver": "zarr", "metadata": {"compressor": None}}
        options = {"kvstore": store / f"{name}/", "dtype": x.dtype, "shape": x.shape}
        tensorstore.open(spec, create=True, **options).result().write(x).result()
    assert tensorstore.ocdbt.dump(store.base).result()["versions"][-1]["root_height"] > 0
    assert_holds(tmp_path, expected)
    [data] = [f for f in tmp_path.glob("d/*") if expected["w5"].tobytes() in f.read_bytes()]
    data.unlink()
    assert_refused(tmp_path, f"{data.name} is missing")


def test_an_orbax_directory_that_is_incomplete(tmp_path):
    path = save_with_orbax(tmp_path / "step", arrays(), use_ocdbt=False)
    ac.dump({"stray": [NAN]}, path / "stray.safetensors")
    assert scanned(path)[0] == 1
    (path / "kernel" / "0.0").unlink()  # TensorStore would give zeros for it
    assert_refused(path, "kernel", "0.0")
    shutil.rmtree(path / "kernel")
    assert_refused(path, "tensor 'kernel': _METADATA lists it")


@sound_and_not
@pytest.mark.parametrize("chunk_bytes", [2**30, 100], ids=["whole", "chunked"])
def test_flax(tmp_path, monkeypatch, nan_at, chunk_bytes):
    from flax import serialization

    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    params = arrays(nan_at) | {"wide": weights(150, 150), "byte": np.uint8([1] * 5)}
    params["float8"] = weights(9, dtype=ml_dtypes.float8_e4m3fn)
    numbers = {"step": 3, "rate": np.float32(0.5), "root": 1j}
    content = serialization.to_bytes({"params": params, **numbers, "note": "a" * 9999, "no": None})
    for name in ("flax_model.msgpack", "checkpoint_3"):
        (folder := tmp_path / name[:4]).mkdir()
        (folder / name).write_bytes(content)
        assert_holds(folder, under("params", params) | numbers)


def test_a_flax_train_state(tmp_path):
    import optax
    from flax import serialization
    from flax.training import early_stopping, train_state

    state = train_state.TrainState.create(apply_fn=None, params=arrays(), tx=optax.adam(0.1))
    content = serialization.to_bytes({"state": state, "stop": early_stopping.EarlyStopping()})
    (path := tmp_path / "x.msgpack").write_bytes(content)
    done = arraycheck("scan", path)
    assert (done.status, "'stop.best_metric': it is infinite" in done.out) == (0, True)
    assert_every_cut_is_refused(path, steps=200)
    path.write_bytes(content * 2)
    assert_refused(path, "after the end of its tree")
    path.write_bytes(b"\x91" * 5000)
    assert_refused(path, "limit of 100 levels")


def test_the_shards_of_a_flax_model(tmp_path):
    from flax import serialization

    shards = {f"layer/{n}": f"flax_model-0000{n}-of-00002.msgpack" for n in (1, 2)}
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": shards}))
    for number, file in enumerate(shards.values(), 1):
        (tmp_path / file).write_bytes(serialization.to_bytes({"layer": {str(number): weights(2)}}))
    assert_holds(tmp_path, {"layer.1": weights(2), "layer.2": weights(2)})
    (tmp_path / file).unlink()
    assert_refused(tmp_path, f"{file}: this shard of the checkpoint is missing")


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path.parent))
    import keras

    return keras


def keras_model(keras, nan_at=None):
    layers = [keras.layers.Dense(12), keras.layers.Dense(2, dtype="bfloat16", use_bias=False)]
    model = keras.Sequential([keras.Input((16,)), *layers])
    values = [weights(16, 12, nan_at=nan_at), weights(12), weights(12, 2, dtype=ml_dtypes.bfloat16)]
    model.set_weights(values)
    names = ["layers/dense/vars/0", "layers/dense/vars/1", "layers/dense_1/vars/0"]
    return model, dict(zip(names, values, strict=True))


@sound_and_not
def test_keras(tmp_path, keras, nan_at):
    model, expected = keras_model(keras, nan_at)
    model.save(tmp_path / "x.keras")
    model.save(tmp_path / "unzipped", zipped=False)
    with zipfile.ZipFile(tmp_path / "deflated.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in (tmp_path / "unzipped").iterdir():
            archive.write(file, file.name)
    for name in ("x.keras", "unzipped", "deflated.keras"):
        assert_holds(tmp_path / name, expected)


def test_a_keras_file_that_is_damaged(tmp_path, keras):
    model, expected = keras_model(keras)
    model.save(path := tmp_path / "x.keras")
    assert_every_cut_is_refused(path)
    replace_value(path, expected["layers/dense/vars/0"][3, 3], 1)
    assert_refused(path, "Bad CRC-32 for its entry model.weights.h5")

    (folder := tmp_path / "sharded").mkdir()
    model.save_weights(folder / "x.weights.json", max_shard_size=7.5e-7)
    assert scanned(folder)[0] == 0
    (folder / "x_00001.weights.h5").unlink()
    assert_refused(folder, "x_00001.weights.h5: this shard of the checkpoint is missing")
