# conda env create -f environment.yml, from the top of the checkout.
# The packages come through pip: conda-forge's nbdev is too old, and it lacks iterative-stratification.
name: icd_hier
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev,lab]
