"""Which of a folder's files are its checkpoint."""

import numpy as np
import pytest

from jax2tflite.files.folders import files_of
from jax2tflite.schemas.problem import InvalidWeights


@pytest.fixture
def checkpoint_among(tmp_path):
    def found(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            with (tmp_path / name).open("wb") as file:
                np.savez(file, x=0)
        return " ".join(str(path.relative_to(tmp_path)) for path in files_of("weights", tmp_path))

    return found


@pytest.mark.parametrize(
    ("checkpoint", "others"),
    [
        ("weights.npz", "samples.npz model.samples.npz Inputs.NPZ calibration_set.npz batch_3.npz labels.npy"),
        ("upsampler.SafeTensors", "._upsampler.SafeTensors .DS_Store optimizer.msgpack"),
        ("model.safetensors", "flax_model.msgpack pytorch_model.bin tf_model.h5 config.json"),
        ("model-00001-of-00002.safetensors model-00002-of-00002.safetensors", ""),
        ("shard-0.npz shard-1.npz", ""),
        ("best_model.npz", ""),
        ("checkpoint_100", ""),
    ],
)
def test_the_checkpoint_is_found(checkpoint_among, checkpoint, others):
    assert checkpoint_among(f"{checkpoint} {others}") == checkpoint


def test_samples_do_not_hide_an_orbax_checkpoint(checkpoint_among):
    assert checkpoint_among("samples.npz saved/7/default/_METADATA") == "saved/7/default"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("weights.npz holdout.npz", "holdout.npz, which may be samples or weights"),
        ("holdout.npz", "holdout.npz, which may be"),
        ("weights.safetensors samples.safetensors", "samples.safetensors, which may be"),
        ("samples.npz", "taken for samples: samples.npz"),
        ("samples.npz params.pkl", "params.pkl, in a format that is never loaded"),
        ("model.safetensors ema.safetensors", "several checkpoints: ema.safetensors, model.safetensors"),
        ("epoch_1.npz epoch_2.npz", "several checkpoints: epoch_1.npz, epoch_2.npz"),
        ("weights.npz saved/_METADATA", "several checkpoints: weights.npz, saved"),
        ("model.safetensors.index.json", "model.safetensors.index.json in .* is not UTF-8"),
    ],
)
def test_an_ambiguous_file_is_refused_by_name(checkpoint_among, names, message):
    with pytest.raises(InvalidWeights, match=message):
        checkpoint_among(names)
