# From the repository's root: conda env create -f environment.yml
# pip installs the same pinned packages as `make setup` does.
name: coregate
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[test]
