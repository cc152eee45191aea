"""Checkpoints as their own libraries write them."""

import json
import shutil
import zipfile

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from safetensors.numpy import save_file

from jax2tflite import emitter
from jax2tflite.emitter.parity.reference import weights as reference_weights
from jax2tflite.files import checkpoints
from jax2tflite.schemas import InvalidWeights, Options
from tests.support import Model, assert_matches, export, rand

PARAMS = {"layers": [{"kernel": rand(6, 5).astype(ml_dtypes.bfloat16)}, {"kernel": rand(5, 4)}], "bias": rand(4)}
X = rand(2, 6)


def apply(params, x):
    first, second = (layer["kernel"].astype(np.float32) for layer in params["layers"])
    return x @ first @ second + params["bias"]


def shards(folder):
    folder.mkdir()
    arrays = {"bias": PARAMS["bias"], **{f"layers.{i}.kernel": x["kernel"] for i, x in enumerate(PARAMS["layers"])}}
    names = {key: f"model-0000{i}-of-00003.safetensors" for i, key in enumerate(arrays, 1)}
    for key, name in names.items():
        save_file({key: arrays[key]}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}), "utf-8-sig")
    (folder / "flax_model.msgpack").write_bytes(b"another format")
    return folder


def index(folder):
    return shards(folder) / "model.safetensors.index.json"


def uploaded_shards(folder):
    """As a service stores them: under its own names, and the index too."""
    return [x.rename(folder / f"weights-{i}") for i, x in enumerate(sorted(shards(folder).glob("model*")))]


def npz(path):
    kernels = {f"layers/{i}/kernel": x["kernel"] for i, x in enumerate(PARAMS["layers"])}
    np.savez(path, bias=PARAMS["bias"], **kernels)
    return path.with_suffix(".npz")


def flax_msgpack(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serialization, "MAX_CHUNK_SIZE", 64)
        path.write_bytes(serialization.to_bytes({"params": PARAMS, "step": 3, "name": "run"}))
    return path


def orbax_manager(folder, steps=(7,)):
    with ocp.CheckpointManager(folder) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.PyTreeSave({"params": PARAMS, "name": "run", "none": None}))
    return folder


def orbax_without_ocdbt(folder):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)).save(folder, PARAMS)
    return folder


def zipped_orbax(folder):
    return shutil.make_archive(folder, "zip", orbax_manager(folder).parent, folder.name)


def from_a_mac(folder):
    """With samples beside the weights."""
    folder.mkdir()
    flax_msgpack(folder / "Params.MSGPACK")
    np.savez(folder / "samples.npz", x=X)
    for name in ("._Params.MSGPACK", "._model.safetensors", ".DS_Store"):
        (folder / name).write_bytes(b"\0\5\26\7")
    return folder


def zipped_on_a_mac(folder):
    path = shutil.make_archive(folder, "zip", shards(folder).parent, folder.name)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/weights/._model.safetensors.index.json", b"\0\5\26\7")
    return path


@pytest.fixture
def convert(tmp_path):
    (tmp_path / "a").write_bytes(export(apply, PARAMS, X))
    return lambda weights: emitter.convert(tmp_path / "a", tmp_path / "m", Options(backend="direct"), weights=weights)


@pytest.mark.parametrize(
    "saved",
    [
        shards,
        index,
        uploaded_shards,
        flax_msgpack,
        orbax_manager,
        orbax_without_ocdbt,
        zipped_orbax,
        from_a_mac,
        zipped_on_a_mac,
    ],
)
def test_a_checkpoint_is_bound(saved, convert, tmp_path):
    report = convert(saved(tmp_path / "weights"))
    assert (report.verdict, report.bound) == ("pass", {"serving_default": ["params"]})
    assert report.summary.endswith("Bound as weights: `params`.")
    assert_matches(Model((tmp_path / "m").read_bytes())(X), apply(PARAMS, X))


@pytest.mark.parametrize(
    ("saved", "kind"),
    [
        (flax_msgpack, "msgpack"),
        (orbax_manager, "orbax"),
        (orbax_without_ocdbt, "orbax"),
        (zipped_orbax, "orbax"),
        (zipped_on_a_mac, "safetensors"),
        (npz, "npz"),
    ],
)
def test_a_bug_in_the_compilers_reader_fails_the_check(saved, kind, convert, tmp_path, monkeypatch):
    read = checkpoints._READERS[kind]
    monkeypatch.setitem(checkpoints._READERS, kind, lambda path: {key: np.flip(x) for key, x in read(path).items()})
    assert convert(saved(tmp_path / "weights")).verdict == "fail"


@pytest.mark.parametrize("kind", ["msgpack", "ocdbt", "zarr"])
def test_both_readers_agree_on_scalars_and_on_names_with_slashes_and_dots(kind, tmp_path):
    tree = {"mlp/~/linear": {"w": rand(2, 3)}, "a.b": {"scale": np.float32(2), "step": 3, "rate": 0.5}}
    if kind == "msgpack":
        (tmp_path / kind).write_bytes(serialization.to_bytes(tree))
    else:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=kind == "ocdbt")).save(tmp_path / kind, tree)
    want = {"mlp/~/linear/w": rand(2, 3), "a.b/scale": 2, "a.b/step": 3, "a.b/rate": 0.5}
    np.testing.assert_equal(checkpoints.read_checkpoint(tmp_path / kind), want)
    np.testing.assert_equal(dict(reference_weights.read([tmp_path / kind], want)), want)


def test_what_is_wrong_with_a_checkpoint_is_named(convert, tmp_path):
    folder = shards(tmp_path / "shards")
    first, *_, listing = uploaded_shards(tmp_path / "uploaded")
    (folder / "model-00002-of-00003.safetensors").unlink()
    (tmp_path / "pickles").mkdir()
    (tmp_path / "cut").write_bytes(flax_msgpack(tmp_path / "whole").read_bytes()[:90])
    np.savez(tmp_path / "x.npz", x=X)
    np.savez(tmp_path / "other.npz", bias=PARAMS["bias"] + 1)
    np.savez(flax_msgpack(shards(tmp_path / "two") / "ema.msgpack").with_name("samples.npz"), x=X)
    for weights, message in [
        ([tmp_path / "whole", tmp_path / "x.npz"], r"every argument \(params, x\), so the model would have no inputs"),
        ([tmp_path / "whole", tmp_path / "other.npz"], "params/bias and bias differ"),
        (shutil.make_archive(tmp_path / "two", "zip", tmp_path / "two"), "The zip holds several checkpoints: .*ema"),
        (folder, "not beside it: model-00002-of-00003.safetensors"),
        ([first, first], "Several files of weights hold bias"),
        (listing, "send each of its shards"),
        (tmp_path / "pickles", "holds no .safetensors"),
        (tmp_path / "cut", "not a readable"),
        (orbax_manager(tmp_path / "run", (1, 2)), "several Orbax checkpoints: .*1/default, .*2/default"),
    ]:
        with pytest.raises(InvalidWeights, match=message):
            convert(weights)
