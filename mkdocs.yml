site_name: hsgd
site_description: Hierarchical local SGD for PyTorch
theme:
  name: readthedocs
  highlightjs: false
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: '*.py*'
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            extensions: [docs/fence_examples.py]
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Starting:
      - tutorial.md
      - migrating.md
      - troubleshooting.md
      - glossary.md
  - Training:
      - multi-host.md
      - sites.md
      - stores.md
      - operating.md
      - clusters.md
      - security.md
      - store-format.md
      - options.md
      - planning.md
      - power.md
      - monitoring.md
      - checkpoints.md
      - setups.md
      - trainers.md
      - guarantees.md
  - Images with many channels:
      - train.md
      - data.md
      - dchag.md
  - Research:
      - simulator.md
      - divergence.md
      - theory.md
      - reproduction.md
      - benchmarks.md
  - Source:
      - api.md
      - reference.md
      - architecture.md
