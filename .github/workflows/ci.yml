name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"

permissions:
  contents: read

env:
  # `.ci/run` uses these flags for a first build. A cached build must keep them.
  CFLAGS: -O0 -g0
  CARGO_INCREMENTAL: "0"

jobs:
  ci:
    runs-on: ubuntu-24.04
    # Debian has Chromium as a package, which Ubuntu has not.
    container:
      image: rust:1.95-bookworm
      # The nightly tests need user namespaces and ptrace.
      options: ${{ github.event_name == 'schedule' && '--init --privileged' || '--init' }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade tests build the last release.
          fetch-depth: 0
      - uses: actions/cache@v4
        with:
          path: |
            /usr/local/cargo/registry
            ~/.cache/shardgate
            target
          key: build-${{ hashFiles('Cargo.lock', 'tests/servers/*') }}
          restore-keys: build-
      - run: .ci/run
      - if: github.event_name == 'schedule'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - if: github.event_name == 'schedule'
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          tests/run --full
