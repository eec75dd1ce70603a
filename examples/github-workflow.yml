# Copy this to .github/workflows/tests.yml. It expects a requirements-test.txt with your framework,
# pytest-xla-isolate and pytest-split, and a self-hosted runner on a TPU machine.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  predict:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements-test.txt
      - uses: actions/cache@v4
        with:
          path: .xla-cache
          key: xla-cpu-${{ github.sha }}
          restore-keys: xla-cpu-
      - name: Fail as a TPU would
        run: >-
          pytest -p pytest_xla_isolate --xla-isolate=shared
          --xla-simulate=v6e-4 --xla-predict=all
          --xla-cache=.xla-cache --xla-logs=xla-logs --junitxml=xla-logs/junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: logs-predict
          path: xla-logs

  tpu:
    needs: predict
    # A stranger's pull request must not run on your machine.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: self-hosted
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements-test.txt libtpu # pin the libtpu that your framework names
      - uses: actions/cache@v4
        with:
          path: .xla-cache
          key: xla-tpu-${{ matrix.shard }}-${{ github.sha }}
          restore-keys: xla-tpu-${{ matrix.shard }}-
      # Shards on one machine take turns, so a device that is busy now is no reason to stop.
      - name: Show the host
        run: pytest -p pytest_xla_isolate --xla-doctor --xla-require=TPU
        continue-on-error: true
      # --xla-strict fails skipped tests. List the reasons that you accept in xla_allow_skip.
      - name: Test on the TPU
        run: >-
          pytest -p pytest_xla_isolate --xla-isolate=shared
          --xla-require=TPU --xla-strict --xla-min-tests=1 --xla-max-hangs=3
          --splits=2 --group=${{ matrix.shard }}
          --xla-cache=.xla-cache --xla-logs=xla-logs --junitxml=xla-logs/junit.xml
          --xla-trace=xla-logs/trace.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: logs-tpu-${{ matrix.shard }}
          path: xla-logs
