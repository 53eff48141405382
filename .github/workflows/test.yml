name: Test and publish

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: python3 run.py test
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html

  library:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", torch: "torch==2.11.*" }
          - { os: ubuntu-latest, python: "3.14", torch: "torch" }
          - { os: macos-latest, python: "3.12", torch: "torch" }
          - { os: windows-latest, python: "3.12", torch: "torch" }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Windows' # Puts the C++ compiler on the path.
        uses: ilammy/msvc-dev-cmd@v1
      - run: pip install "${{ matrix.torch }}" --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -e ".[dev]"
      # A hosted Mac reports a GPU that it cannot use.
      - run: pytest -q -n auto -m "not gpu" --ignore tests/tools --ignore tests/support

  # To publish, set the repository's Pages source to GitHub Actions and its variable PUBLISH_BOOK to true.
  publish:
    if: github.ref == 'refs/heads/main' && vars.PUBLISH_BOOK == 'true'
    needs: test
    runs-on: ubuntu-latest
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
