// Runs the detector on an image of horizontal stripes, and prints the direction that it finds: 0.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "detector.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

alignas(16) static uint8_t arena[DETECTOR_ARENA_BYTES];

int main() {
  tflite::MicroMutableOpResolver<DETECTOR_OP_COUNT> resolver;
  DETECTOR_REGISTER_OPS(resolver);
  tflite::MicroInterpreter interpreter(tflite::GetModel(detector_tflite), resolver, arena, sizeof(arena));
  if (interpreter.AllocateTensors() != kTfLiteOk) return 1;

  TfLiteTensor* image = interpreter.input(0);
  for (int i = 0; i < 16 * 16; ++i) {
    long stored = std::lround(std::sin(i / 16) / image->params.scale) + image->params.zero_point;
    image->data.int8[i] = static_cast<int8_t>(std::clamp(stored, -128L, 127L));
  }
  if (interpreter.Invoke() != kTfLiteOk) return 1;

  const int8_t* scores = interpreter.output(0)->data.int8;
  std::printf("%d\n", static_cast<int>(std::max_element(scores, scores + 4) - scores));
}
