name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The image has the minimum supported Rust version, and the Debian release whose server
    # packages the suite is tested against.
    container:
      image: rust:1.100-bookworm
      options: --init
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: scripts/test
      - run: scripts/check-packages
