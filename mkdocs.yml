site_name: dynax
strict: true
exclude_docs: examples/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            docstring_options: {warnings: false}
nav:
  - index.md
  - choosing.md
  - coming-from.md
  - Basics: [models.md, ready-made.md, inference.md, distributions.md]
  - Learning: [fitting.md, em.md, uncertainty.md, particle-mcmc.md, diagnostics.md]
  - Nonlinear: [nonlinear.md, particles.md]
  - Regimes:
      - discrete.md
      - discrete-fitting.md
      - markov-switching.md
      - structured-chains.md
      - switching.md
      - switching-methods.md
  - Deep models: [layers.md, deep.md]
  - In practice: [pandas.md, plots.md, online.md, storage.md, scaling.md, parallel.md]
  - Going further: [extending.md, architecture.md, limits.md, benchmarks.md, reference.md]
