name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal
      - run: cargo +1.95 build --locked --release --package oncely
      - run: target/release/oncely demo
      - run: tar -czf "oncely-$GITHUB_REF_NAME-${{ matrix.target }}.tar.gz" LICENSE-APACHE LICENSE-MIT NOTICE -C target/release oncely
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: oncely-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum oncely-*.tar.gz > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft oncely-*.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
