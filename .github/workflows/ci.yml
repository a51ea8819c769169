name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # .ci/run would install these itself, but only as root.
      - name: Install system packages
        run: sudo apt-get update -qq && sudo apt-get install -y -qq graphviz iproute2 g++
      - name: Allow the user namespaces in which the tests simulate hosts
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Free disk space for two installs of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
      - if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: make test-weekly

  # Shows what the next release of torch breaks, before the upper bound in pyproject.toml is raised.
  newest-torch:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install system packages
        run: sudo apt-get update -qq && sudo apt-get install -y -qq graphviz iproute2 g++
      - name: Free disk space for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # In a separate command, pip upgrades torch past shardfx's bound and only reports the conflict.
      - name: Install shardfx, and then the newest torch
        run: |
          python -m venv "$RUNNER_TEMP/newest"
          "$RUNNER_TEMP/newest/bin/pip" install --quiet --editable ".[test]"
          "$RUNNER_TEMP/newest/bin/pip" install --quiet --upgrade torch liger-kernel
          "$RUNNER_TEMP/newest/bin/pip" show torch
      - run: make --keep-going test-newest test-cuda CUDA_VENV="$RUNNER_TEMP/newest"
