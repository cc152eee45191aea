"""The reading of a jax2tflite.toml."""

import pytest

from jax2tflite.files.project import Project
from jax2tflite.schemas.problem import InvalidOption

FILE = """\
backend = "direct"
min_snr = 25

[models.a]
artifacts = [
    "encode.jaxexport",  # quantize = 1
    "decode.jaxexport",
]
dims = { b = 1, t = 8 }
baseline = "released"
max_drift = 0.1

[models.a.variants.android]
quantize = "int8"
quantize_skip = ["head", "stem"]
quantize_recipe = "recipe.json"

[models.a.variants.serving]
format = "saved_model"
backend = "tf"

[models.b]
artifacts = "b.jaxexport"
output = "app/b.bin"
"""


@pytest.mark.parametrize("content", [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_variant_inherits_what_applies_to_it(content):
    android, serving, b = Project(content).variants
    assert [x.filename for x in (android, serving, b)] == ["a-android.tflite", "a-serving.zip", "b.bin"]
    assert android.options == {
        **{"backend": "direct", "min_snr": 25, "dims": "b=1,t=8", "max_drift": 0.1},
        **{"quantize": "int8", "quantize_skip": "head,stem"},
    }
    assert (android.recipe_file, android.files["baseline"]) == ("recipe.json", ["released"])
    assert serving.options == {"backend": "tf", "dims": "b=1,t=8", "format": "saved_model"}
    assert serving.files == {"artifact": ["encode.jaxexport", "decode.jaxexport"]}
    assert "max_drift" not in android.without_baseline().options


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('quantize = "int8"', 'quantise = "int8"', "14: models.a.variants.android.quantise: .* mean `quantize`"),
        ('"int8"', '"int7"', "14: models.a.variants.android.quantize: .*'int7'"),
        ('quantize_skip = ["head", "stem"]', 'format = "coreml"', "15: models.a.variants.android.format: .*'coreml'"),
        ('"int8"', "int8", "14: This is not valid TOML .*: quantize = int8"),
        ('"decode.jaxexport"', "3", "5: models.a.artifacts: It takes a path"),
        ("b = 1", 'b = "one"', "9: models.a.dims: "),
        ("0.1", "-1", "11: models.a.max_drift: "),
        ("max_drift = 0.1", "oldest_runtime = 2.20", "11: models.a.oldest_runtime: .* in quotes"),
        ("min_snr = 25", "c_name = 'x'", "2: c_name: .* format=c_header"),
        ('backend = "tf"', "", "19: models.a.variants.serving.format: .* Pass backend=tf"),
        ('artifacts = "b.jaxexport"', "", "22: models.b: It needs `artifacts`"),
        ("[models.b]", '[models."../b"]', "22: models.../b: A name"),
        ("[models.b]", "[models.a-android]", "22: models.a-android: .* a/android"),
        ("[models.b]", "[model.b]", "22: model: .* mean `models`"),
        ("[models.b]", "[[models.b]]", "22: models.b: It must be a table"),
        ("variants.serving]", "serving]", "18: models.a.serving: There is no such key"),
        (FILE, "", "1: models: .* at least one"),
    ],
    ids=range(17),
)
def test_a_mistake_names_its_line_and_key(right, wrong, said, newline):
    with pytest.raises(InvalidOption, match=f"jax2tflite.toml:{said}"):
        Project(FILE.replace(right, wrong).replace("\n", newline).encode())
