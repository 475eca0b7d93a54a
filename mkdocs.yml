# The manual as a site, which scripts/docs builds with Zensical.
site_name: shardloader
use_directory_urls: false # so that site/index.html opens without a server
docs_dir: build/docs # written by scripts/docs_pages.py

theme:
  font: false # the pages fetch nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: ["scripts/docs_pages.py:DoctestExamples"]
            filters: public
            heading_level: 1
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Guides:
      - A text classifier: guides/text-classifier.md
      - Fine-tuning: guides/fine-tuning.md
      - Pretraining: guides/pretraining.md
      - Images: guides/images.md
      - Segmentation: guides/segmentation.md
      - Speech: guides/speech.md
      - Tables: guides/tables.md
      - Time series and episodes: guides/time-series.md
      - Many GPUs: guides/many-gpus.md
      - Finding a stall: guides/finding-a-stall.md
      - Moving from another loader: migrating.md
      - Examples: examples/index.md
  - Getting data in:
      - Sources: sources.md
      - Naming and checking files: files.md
      - File formats: formats.md
      - HDF5, Zarr and safetensors: array-stores.md
      - Remote shards: remote.md
      - Preparing shards: preparing.md
      - Chats and preference pairs: chats.md
  - Making batches:
      - Loading: loading.md
      - Batch recipes: recipes.md
      - Transforms: transforms.md
      - Causal language models: causal-lm.md
      - Images, sound and arrays: media.md
  - Training:
      - Tensors and devices: devices.md
      - Ranks: ranks.md
      - Checkpoints: checkpoints.md
      - Steps: steps.md
      - Lightning, accelerate and the Trainer: frameworks.md
      - Failures and memory: failures.md
      - Profiling: profiling.md
  - Building blocks:
      - Pipes: pipes.md
      - Looking inside a pipe: graphs.md
      - Writing a pipe stage: custom-stages.md
      - The data service: service.md
      - A loader from your own functions: dataset-loader.md
      - Samplers and batchify functions: samplers.md
  - Reference:
      - All public names: reference.md
      - Stored formats: stored-formats.md
      - shardloader: api/shardloader.md
      - batchify: api/shardloader.batchify.md
      - debug: api/shardloader.debug.md
      - gluon.batchify: api/shardloader.gluon.batchify.md
      - gluon.loading: api/shardloader.gluon.loading.md
      - gluon.sampler: api/shardloader.gluon.sampler.md
      - huggingface: api/shardloader.huggingface.md
      - lightning: api/shardloader.lightning.md
      - pipes: api/shardloader.pipes.md
      - service: api/shardloader.service.md
      - testing: api/shardloader.testing.md
  - Project:
      - Benchmarks: benchmarks.md
      - Benchmark methods: benchmark-methods.md
      - Architecture: architecture.md
      - Internals: internals.md
      - Contributing: contributing.md
      - Changelog: changelog.md
