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
  - One job:
      - multi-host.md
      - planning.md
      - options.md
      - setups.md
      - trainers.md
      - checkpoints.md
      - monitoring.md
  - Across sites:
      - sites.md
      - stores.md
      - operating.md
      - clusters.md
      - security.md
      - power.md
  - Images with many channels:
      - train.md
      - data.md
      - dchag.md
  - Research:
      - simulator.md
      - divergence.md
      - theory.md
      - reproduction.md
  - Benchmarks:
      - benchmarks.md
      - benchmarks-accuracy.md
      - benchmarks-rounds.md
      - benchmarks-sites.md
      - benchmarks-faults.md
      - benchmarks-planner.md
      - benchmarks-carbon.md
      - benchmarks-dchag.md
      - benchmarks-tools.md
  - Specifications:
      - reference.md
      - guarantees.md
      - formats.md
      - planner-model.md
      - architecture.md
