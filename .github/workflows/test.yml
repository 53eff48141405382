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
