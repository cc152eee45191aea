import subprocess

import numpy as np
import pytest

from jax2tflite.emitter.formats import c_header as header
from jax2tflite.schemas.problem import LimitExceeded
from tests.emitter.quantize.models import Subject, cnn
from tests.support import Model, rand

PROGRAM = """
#include <stdint.h>
#include <stdio.h>
#include "model.h"
#include "model.h"

int main(void) {
  volatile uintptr_t address = (uintptr_t)digits_tflite;
  fwrite(digits_tflite, 1, DIGITS_TFLITE_BYTES, stdout);
  return address % 16 != 0 || __alignof__(digits_tflite) < 16;
}
"""


def compiled_output(folder, content, *compiler):
    (folder / "model.h").write_bytes(content)
    (folder / "main.c").write_text(PROGRAM)
    subprocess.run([*compiler, "-Wall", "-Wextra", "-Werror", "main.c", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], capture_output=True, check=True).stdout


def test_it_compiles_as_c_and_as_cpp_to_the_aligned_model(tmp_path):
    options = {"quantize": "int8", "quantize_io": "integer", "target": "micro"}
    content, report = cnn().convert(format="c_header", c_name="digits", **options)
    compilers = (["cc", "-std=c99"], ["cc", "-std=c11"], ["c++", "-x", "c++", "-std=c++11"])
    (embedded,) = {compiled_output(tmp_path, content, *compiler) for compiler in compilers}
    image = (rand(2, 16, 16, 1) * 30).astype(np.int8)
    assert len(embedded) == report.model.size
    np.testing.assert_array_equal(Model(embedded)(image), cnn().model(quantize="int8", quantize_io="integer")[0](image))
    assert b'input 0, "image": int8[2, 16, 16, 1], real = ' in content
    assert f"#define DIGITS_OP_COUNT {len(report.micro.registrations)}\n".encode() in content


def test_a_name_stays_inside_its_comment(tmp_path):
    subject = Subject(lambda x: {"*/ é\n#error ??/\\": x * 2}, (rand(3),))
    content, _ = subject.convert(format="c_header", c_name="digits")
    assert Model(compiled_output(tmp_path, content, "cc", "-std=c11")).ops == ["MUL"]


def test_a_large_model_is_refused(monkeypatch):
    monkeypatch.setattr(header, "LARGEST_MODEL", 1000)
    with pytest.raises(LimitExceeded, match="Quantize it"):
        cnn().convert(format="c_header")
