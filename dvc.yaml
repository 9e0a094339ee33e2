# The only description of the pipeline. Datasets and models come from params.yaml.
stages:
  # Checks params.yaml before any work starts, and writes each stage's fingerprint: its code and its libraries.
  prepare:
    cmd: threatscope stage prepare
    meta:
      always: true # Every flow runs it, because DVC cannot see that another installation is in use.
    deps:
      - params.yaml
    outs:
      - .threatscope/code:
          cache: false
      # Links to the installed package and to pretrained weights. This stage runs again when those change,
      # or when a library is upgraded.
      - .threatscope/local/installed/package:
          cache: false
          persist: true
      - .threatscope/local/weights:
          cache: false
          persist: true
      # Links to your own networks, augmentations and metrics. If DVC cannot find one, delete this folder.
      - .threatscope/local/part-links:
          cache: false
          persist: true

  ingest:
    foreach: ${datasets}
    do:
      cmd: threatscope stage ingest ${key}
      deps:
        - .threatscope/code/ingest
        - data/raw/${key}
      params:
        - datasets.${key}.ingest
      outs:
        - data/derived/${key}/ingest
        - data/derived/${key}/original

  validate:
    foreach: ${datasets}
    do:
      cmd: threatscope stage validate ${key}
      deps:
        - .threatscope/code/validate
        - data/derived/${key}/ingest
      params:
        - datasets.${key}.validate
      outs:
        - data/derived/${key}/validate
        - data/derived/${key}/valid

  split:
    foreach: ${datasets}
    do:
      cmd: threatscope stage split ${key}
      deps:
        - .threatscope/code/split
        - data/derived/${key}/validate
      params:
        - datasets.${key}.split
      outs:
        - data/derived/${key}/split
        # The ledger, which keeps images in their splits. It belongs in git.
        - data/raw/${key}.splits.csv:
            cache: false
            persist: true

  balance:
    foreach: ${datasets}
    do:
      cmd: threatscope stage balance ${key}
      deps:
        - .threatscope/code/balance
        - data/derived/${key}/split
      params:
        - datasets.${key}.balance
      outs:
        - data/derived/${key}/balance

  bootstrap:
    foreach: ${datasets}
    do:
      cmd: threatscope stage bootstrap ${key}
      deps:
        - .threatscope/code/bootstrap
        - data/derived/${key}/balance
      params:
        - datasets.${key}.bootstrap
      outs:
        - data/derived/${key}/bootstrap

  denoise:
    foreach: ${datasets}
    do:
      cmd: threatscope stage denoise ${key}
      deps:
        - .threatscope/code/denoise
        - data/derived/${key}/original
        - data/derived/${key}/valid
      params:
        - datasets.${key}.denoise
      outs:
        - data/derived/${key}/denoised

  report:
    foreach: ${datasets}
    do:
      cmd: threatscope stage report ${key}
      deps:
        - .threatscope/code/report
        - data/derived/${key}/split
        - data/derived/${key}/original
      params:
        - datasets.${key}.denoise
      outs:
        - data/derived/${key}/report.html

  train:
    foreach: ${models}
    do:
      cmd: threatscope stage train ${key}
      meta:
        pool: gpu
      deps:
        - .threatscope/code/train
        - .threatscope/local/weights/${key}
        - data/derived/${item.train.dataset}/${item.train.data}
        - data/derived/${item.train.dataset}/${item.train.pixels}
        - .threatscope/code/models/${key}.train.parts.json
        # `prepare` writes these. They are placeholders unless the model has a teacher or unlabelled images.
        - .threatscope/local/inputs/${key}/teacher
        - .threatscope/local/inputs/${key}/unlabelled
        - .threatscope/local/inputs/${key}/grouping
      params:
        - models.${key}.train
      outs:
        - runs/${key}

  package:
    foreach: ${models}
    do:
      cmd: threatscope stage package ${key}
      deps:
        - .threatscope/code/package
        - runs/${key}
        - data/derived/${item.train.dataset}/split
        - data/derived/${item.train.dataset}/original
      params:
        - models.${key}.package
      outs:
        - models/${key}

  evaluate:
    foreach: ${models}
    do:
      cmd: threatscope stage evaluate ${key}
      deps:
        - .threatscope/code/evaluate
        - models/${key}
        - runs/${key}/history.json
        - data/derived/${item.train.dataset}/split
        - data/derived/${item.train.dataset}/original
        - .threatscope/code/models/${key}.evaluate.parts.json
      params:
        - models.${key}.evaluate
        - models.${key}.gate
      outs:
        - reports/${key}/report.html
        - reports/${key}/report-without-pixels.html
      metrics:
        - reports/${key}/metrics.json
      plots:
        - reports/${key}/pr.json:
            x: recall
            y: precision
        - reports/${key}/roc.json:
            x: false_boxes_per_image
            y: pd
        - reports/${key}/training.json:
            x: epoch
            y: val_map50

  register:
    cmd: threatscope stage register
    meta:
      publishes: true # A flow pushes the data first, so that every registered version can be restored.
    deps:
      - .threatscope/code/register
      - models
      - reports
    params:
      - tracking
    outs:
      # It goes when the store goes, so that a new store is filled again.
      - mlruns/store-id:
          cache: false
