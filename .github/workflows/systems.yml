# The README's two commands, natively on each system.
name: systems

on: [push, pull_request]

permissions:
  contents: read

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup update --no-self-update stable
      - run: cargo run --release -- run -n 4 --example train
      - run: cargo test --workspace
