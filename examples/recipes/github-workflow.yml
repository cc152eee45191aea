# Copy to .github/workflows/, and convert.sh to tools/. The build fails if the model does not match JAX.
name: TFLite model
on: [push, pull_request]

jobs:
  convert:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - name: Convert
        env:
          JAX2TFLITE_SERVER: ${{ vars.JAX2TFLITE_SERVER }}
          JAX2TFLITE_TOKEN: ${{ secrets.JAX2TFLITE_TOKEN }}
        # It sends model.weights.* and model.samples.* too. For other names, add --weights FILE and --samples FILE.
        run: tools/convert.sh model.jaxexport model.tflite
      - uses: actions/upload-artifact@v4
        with:
          name: model
          path: model.tflite
