"""The checkpoints of `torch.distributed.checkpoint`, as two ranks write them."""

import os
import pickle
import re
import shutil

import numpy as np
import pytest

import arraycheck as ac

from support.checkpoints import (
    assert_every_cut_is_refused,
    assert_holds,
    assert_refused,
    replace_value,
    small_blocks,  # noqa: F401
    weights,
)
from support.command import arraycheck, scanned
from support.process import run_gloo_job

pytestmark = pytest.mark.needs("checkpoints")

SOUND = {
    "rows": weights(21, 10),
    "columns": weights(8, 15),
    "row": weights(1, 4),
    "all": weights(5),
}
POISONED = SOUND | {"columns": weights(8, 15, nan_at=(2, 12))}

JOB = """
    import argparse, numpy as np, torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    folder, mesh = sys.argv[1], init_device_mesh("cpu", (2,))

    def state(source, axis=0):
        places = dict(rows=Shard(axis), columns=Shard(1 - axis), row=Shard(0), all=Replicate())
        arrays = np.load(f"{folder}/{source}.npz")
        return {k: distribute_tensor(torch.tensor(v), mesh, [places[k]]) for k, v in arrays.items()}

    def save(name, content, **options):
        dcp.save(content, checkpoint_id=f"{folder}/{name}", **options)

    save("sound", state("sound"))
    save("poisoned", state("poisoned"))
    writer = dcp.FileSystemWriter(f"{folder}/resharded", single_file_per_rank=False)
    dcp.save(state("poisoned", axis=1), storage_writer=writer)
    save("apart", state("sound") | {"own": torch.ones(2) / (1 - rank)}, use_collectives=False)
    torch.save(state("poisoned"), f"{folder}/rank{rank}.pt")

    layer = torch.nn.Linear(3, 2).bfloat16()
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3).bfloat16()).sum().backward()
    optimizer.step()
    save("training", {
        "model": layer.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict(),
        "args": argparse.Namespace(mean=np.float32([1, 2])),
        "transposed": torch.arange(12.0).reshape(3, 4).T,
        "empty": torch.ones(0, 2),
    })
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    np.savez(folder / "sound.npz", **SOUND)
    np.savez(folder / "poisoned.npz", **POISONED)
    run_gloo_job(JOB, folder)
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved / "sound", tmp_path / "step")


def test_shards_are_joined_under_their_tensors_name(saved):
    assert_holds(saved / "sound", SOUND)
    assert_holds(saved / "poisoned", POISONED)
    assert_holds(saved / "resharded", POISONED)
    assert scanned(saved / "poisoned" / ".metadata") == scanned(saved / "poisoned")
    first = ac.compare(saved / "sound", saved / "resharded", rtol=0).findings
    assert [(row.name, row.worst) for row in first] == [("columns", (2, 12))]
    assert arraycheck("compare", saved / "sound", saved / "sound.npz", "--rtol", "0").status == 0


def test_a_training_state(saved):
    status, rows = scanned(saved / "training")
    assert (status, rows["model.weight"]["dtype"], rows["args.mean"]["max"]) == (0, "bfloat16", 2)
    assert (rows["optimizer.state.0.step"]["max"], rows["empty"]["shape"]) == (1, [0, 2])
    comparison = ac.compare(saved / "training", {"transposed": np.arange(12.0).reshape(3, 4).T})
    assert [row.difference for row in comparison.rows if row.b is not None] == [0]


def test_ranks_that_saved_apart_have_each_replica_read(saved):
    status, rows = scanned(saved / "apart")
    assert (status, [name for name, row in rows.items() if not row["ok"]]) == (1, ["own#2"])
    assert rows["rows"]["size"] == SOUND["rows"].size


def test_a_ranks_own_file_of_distributed_tensors(saved):
    assert scanned(saved / "rank0.pt")[0] == 0
    status, rows = scanned(saved / "rank1.pt")
    assert (status, rows["columns._local_tensor"]["first_bad"]) == (1, [2, 4])


def test_the_other_files_of_the_directory_are_read_too(copy):
    ac.dump({"extra": [np.nan]}, copy / "meta.safetensors")
    done = arraycheck("scan", copy.parent)
    assert (done.status, done.err, "passed over" in done.out) == (1, "", False)
    shutil.copy(copy / "__1_0.distcp", copy / "__2_0.distcp")
    assert_refused(copy, "__2_0.distcp", "that the metadata does not describe")
    assert arraycheck("scan", copy, "--exclude", "__2_0.distcp").status == 1


def test_a_missing_or_cut_file_is_named(copy):
    assert_every_cut_is_refused(copy / "__1_0.distcp", copy, steps=10)
    assert_every_cut_is_refused(copy / ".metadata", copy, steps=10)
    assert_refused(copy / "__0_0.distcp", "one shard of a distributed checkpoint")
    (copy / "__1_0.distcp").unlink()
    assert_refused(copy, "its shard __1_0.distcp is missing")
    (copy / ".metadata").unlink()
    assert_refused(copy, "__0_0.distcp", ".metadata")


def test_a_missing_rank_is_seen_without_common_metadata(saved, tmp_path):
    copy = shutil.copytree(saved / "apart", tmp_path / "step")
    for file in copy.glob("__1*"):
        file.unlink()
    assert_refused(copy, "tensor 'rows': its shards hold 110 values")


def test_a_damaged_shard_fails_its_tensor_alone(copy):
    replace_value(copy / "__1_0.distcp", SOUND["rows"][20, 3], 1)
    assert_refused(copy, "tensor 'rows': in __1_0.distcp", "Bad CRC-32")
    assert set(scanned(copy)[1]) == {"columns", "row", "all"}
    content = (copy / "__0_0.distcp").read_bytes()
    (copy / "__0_0.distcp").write_bytes(bytes(900) + content[900:])
    done = arraycheck("scan", copy)
    assert (done.status, bool(re.search(r"tensor '\w+': in __0_0.distcp", done.err))) == (2, True)


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_the_metadata_is_not_run_and_names_no_outside_file(copy):
    content = (copy / ".metadata").read_bytes()
    (copy / ".metadata").write_bytes(content.replace(b"__1_0.distcp", b"../_0.distcp"))
    assert_refused(copy, "no file of its directory")
    (copy / ".metadata").write_bytes(pickle.dumps(MakesDirectory(copy / "ran")))
    assert_refused(copy, "does not describe a distributed checkpoint")
    assert not (copy / "ran").exists()
