name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

jobs:
  check:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          # Targets that need the same build share a job.
          - { python: "3.11", targets: lint test test-arm-short check-apple-types }
          - { python: "3.12", targets: test-middle test-newest test-package }
          - { python: "3.11", targets: sanitize }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo .ci/packages
      - run: make ${{ matrix.targets }} TESTING=ON

  # Unpinned versions, to learn of a break before users do without blocking a change.
  latest:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test-latest

  # Too slow or too large for every change. The runners of public repositories have 16 GB.
  long:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-long test-huge
