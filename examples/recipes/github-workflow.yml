# Copy to .github/workflows/. The build fails if a model does not match JAX, or breaks a budget.
name: TFLite models
on: [push, pull_request]

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - name: Install
        run: pip install -r requirements.txt # which lists jax2tflite
      - uses: actions/cache@v4 # so that unchanged variants are skipped
        with:
          path: build
          key: models-${{ github.sha }}
          restore-keys: models-
      - name: Build
        env: # Without a server, the runner does the work.
          JAX2TFLITE_SERVER: ${{ vars.JAX2TFLITE_SERVER }}
          JAX2TFLITE_TOKEN: ${{ secrets.JAX2TFLITE_TOKEN }}
        run: jax2tflite build
      - name: Summarize
        if: ${{ !cancelled() }}
        run: cat build/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: models
          path: build
