"""Runs models in MediaPipe Tasks, under its own Python. It reads requests as JSON, and prints the answers."""

import json
import sys

import mediapipe as mp
import numpy as np
from mediapipe.tasks.metadata import metadata_schema_py_generated as schema, schema_py_generated as tflite
from mediapipe.tasks.python import audio, text, vision
from mediapipe.tasks.python.components.containers import AudioData


def scores(result):
    return [{x.category_name or x.index: x.score for x in head.categories} for head in result.classifications]


def run(task, model, given):
    def opened(module, name, **options):
        options = getattr(module, f"{name}Options")(mp.tasks.BaseOptions(model), **options)
        return getattr(module, name).create_from_options(options)

    if task.startswith("image"):
        given = mp.Image(mp.ImageFormat.SRGB, np.uint8(given))
    match task:
        case "image_classification":
            with opened(vision, "ImageClassifier") as runner:
                return scores(runner.classify(given))
        case "image_embedding":
            with opened(vision, "ImageEmbedder") as runner:
                return runner.embed(given).embeddings[0].embedding.tolist()
        case "image_segmentation":
            with opened(vision, "ImageSegmenter", output_category_mask=True) as runner:
                return [runner.labels, runner.segment(given).category_mask.numpy_view().squeeze().tolist()]
        case "audio_classification":
            with opened(audio, "AudioClassifier") as runner:
                return [scores(x) for x in runner.classify(AudioData.create_from_array(np.float32(given), 8000))]
        case "text_classification":
            with opened(text, "TextClassifier") as runner:
                return scores(runner.classify(given))
        case "text_embedding":
            with opened(text, "TextEmbedder") as runner:
                return runner.embed(given).embeddings[0].embedding.tolist()


def metadata(path):
    """As the code that is generated from the published schema reads it."""
    with open(path, "rb") as file:
        model = tflite.ModelT.InitFromPackedBuf(file.read())
    (content,) = (model.buffers[x.buffer].data.tobytes() for x in model.metadata if x.name == b"TFLITE_METADATA")
    assert schema.ModelMetadata.ModelMetadataBufferHasIdentifier(content, 0)
    return schema.ModelMetadataT.InitFromPackedBuf(content)


def plain(x):
    return x.decode() if isinstance(x, bytes) else x.tolist() if isinstance(x, np.ndarray) else vars(x)


answers = {name: {"result": run(*each), "metadata": metadata(each[1])} for name, each in json.load(sys.stdin).items()}
json.dump(answers, sys.stdout, default=plain)
