site_name: multiyolo
site_description: One YOLO backbone with a head for each dataset, from a Darknet-style cfg
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

exclude_docs: |
  generate.py
  __pycache__/

# `make docs` builds with --strict, which makes each warning an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

# The reader's browser fetches MathJax, and the theme fetches Mermaid on a page that has a diagram.
extra_javascript:
  - https://unpkg.com/mathjax@3/es5/tex-mml-chtml.js

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - Train a model:
          - how-to/train.md
          - how-to/datasets.md
          - how-to/tiles.md
          - how-to/multi-gpu.md
      - Predict more than boxes:
          - how-to/masks-and-keypoints.md
          - how-to/attributes.md
          - how-to/oriented.md
          - how-to/semantic.md
      - Change a trained model:
          - how-to/importing.md
          - how-to/heads.md
          - how-to/teachers.md
          - how-to/fusing.md
      - Measure and improve:
          - how-to/report.md
          - how-to/picking.md
          - how-to/ablations.md
          - how-to/sharing.md
      - Run a model:
          - how-to/detect.md
          - how-to/tracking.md
          - how-to/export.md
          - how-to/serving.md
      - Write your own code:
          - how-to/python.md
          - how-to/extending.md
  - Reference:
      - reference/flags.md
      - reference/settings.md
      - reference/cfg.md
      - reference/formats.md
      - reference/losses.md
      - reference/runs.md
      - reference/sources.md
      - reference/outputs.md
      - reference/python.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
