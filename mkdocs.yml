site_name: bitforbit
site_description: GPU speed with the same bits as your laptop
theme: {name: readthedocs, highlightjs: false}
hooks: [tools/docs_reference.py]
markdown_extensions: [tables, pymdownx.superfences, toc: {permalink: true}]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Installing: installing.md
  - Guides:
      - guides/connectomes.md
      - guides/circuits.md
      - guides/brain.md
      - guides/neuron-models.md
      - guides/screens.md
      - guides/sweeps.md
      - guides/figures.md
      - guides/closed-loops.md
      - guides/shiu.md
      - guides/seeing.md
      - guides/vision.md
      - guides/audit.md
      - guides/kernels.md
      - guides/census.md
      - guides/fuse.md
      - guides/softmax.md
      - guides/language-models.md
      - guides/rig.md
      - guides/studies.md
  - performance.md
  - Reference:
      - reference/commands.md
      - Python:
          - reference/api/brain.md
          - reference/api/shiu.md
          - reference/api/audit.md
          - reference/api/fuse.md
          - reference/api/softmax.md
          - reference/api/rig.md
          - reference/api/workloads.md
          - reference/api/errors.md
      - Files:
          - reference/formats/connectomes.md
          - reference/formats/rig.md
          - reference/formats/torchscript.md
          - reference/formats/saved-folders.md
          - reference/formats/runs.md
          - reference/formats/screens.md
          - reference/formats/sweeps.md
          - reference/formats/vision.md
          - reference/formats/audit.md
  - Internals:
      - internals/equal-bits.md
      - internals/simulator.md
      - internals/audit.md
      - internals/fuser.md
      - internals/matmul.md
      - internals/softmax.md
      - internals/backend.md
      - internals/rig.md
