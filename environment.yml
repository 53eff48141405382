# conda env create -f environment.yml && conda activate spenlib && python -m tools test
name: spenlib
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pytorch-cpu=2.13
  - numba
  - scikit-learn
  - pandas
  - matplotlib-base
  - seaborn-base
  - pip
  - pip:
      - -e .[dev]
variables:
  JUPYTER_PREFER_ENV_PATH: "1"
