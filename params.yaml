# What the pipeline does. Change a value and run `dvc repro`: only the stages that it touches run again.
# Each dataset and each model has a section for each of its stages; `{}` takes the defaults.
# To bring your own images: threatscope add xray PATH

datasets:
  xray:
    ingest:
      classes: [gun, knife, scissors] # In the order of their ids. Any other class in the labels is an error.
    validate:
      set_aside: # Errors stop the run, unless their images are named here.
        files: [] # Such as train/images/0071.jpg, or "old/*".
        rules: [] # Such as corrupt-image.
    split: # Shares for the images that come without a split. An image never changes its split.
      val: 0.2
      test: 0.2
    balance: {}
    bootstrap: {}
    denoise: {}

  body:
    ingest:
      classes: [person, gun]
      context: [person] # No threat: it raises no alarm and counts in no score.
      group: person # A column of the labels. A group's images stay in one split.
    validate: {}
    split:
      val: 0.2
      test: 0.2
    balance:
      enabled: true # As many training images with a threat as without.
    bootstrap:
      alpha: 4 # Each side is resampled to 4 times its size.
    denoise:
      wiener: 5 # The filter's window, in pixels. It travels in the bundle.

  photos:
    ingest:
      classes: [gun, knife, bottle]
      table: cases.csv # More columns for each image. `difficulty` becomes the normal and hard slices.
    validate: {}
    split:
      val: 0.2
      test: 0.2
    balance: {}
    bootstrap: {}
    denoise: {}

# A baseline or an ablation is one more entry. Models can share a dataset.
models:
  gema:
    train:
      dataset: xray
      data: split # The table to train on: split, balance or bootstrap.
      pixels: original # Or denoised.
      network: gema # gema, gema-seg, lim, fer, eod, or a stock one such as yolov8.
      size: n # n, s, m, l or x.
      recipe: quick # quick is for the sample, tuned for your data, and paper has the paper's settings.
      epochs: 9 # null leaves a setting to the recipe.
      minutes: null # A time budget. The schedule is fitted to it.
      lr: 0.004
    package: # Thresholds are chosen on validation data. A new budget does not retrain.
      alarm:
        pfa: 0.05 # The share of clean images that may raise an alarm.
      review:
        pfa: 0.2
      runtime: auto # cuda on a GPU; else the first of int8, openvino and torch that scores as well. Nothing is timed.
    evaluate:
      prevalence: 0.01 # The share of images with a threat in service, for the precision to expect.
    gate: # What `threatscope promote` demands, on test data.
      floors: # Overall, and on each class and slice.
        map50: 0.5
        pd: 0.5 # The share of threats caught at the alarm threshold.
        named: {} # For one class or slice, such as {gun: {pd: 0.9}}.
      margins:
        overall: 0.05 # How much worse than the champion, or an earlier one, a new model may be.

  fer:
    train:
      dataset: body
      data: bootstrap
      pixels: denoised
      network: fer
      size: n # The paper's is m.
      recipe: quick
      epochs: 3
      minutes: null
      lr: 0.004
    package: {}
    evaluate: {}
    gate: {}

  eod:
    train:
      dataset: photos
      data: split
      pixels: original
      network: eod
      size: n # The paper's is m.
      recipe: quick
      epochs: 7
      minutes: null
      lr: 0.004
    package: {}
    evaluate: {}
    gate: {}

tracking:
  uri: null # An MLflow server. null keeps the store in mlflow.db, which `threatscope ui` shows.
  experiment: threatscope
  pixels: false # Whether the reports in MLflow may show images.
