# What drives Chromium for the tests of the page. browser.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - numpy
  - pip
  - python=3.13
  - tqdm
