# The project's settings. Change a value and run `dvc repro`: only the stages that it affects run again.
# Each dataset and each model has a section for each of its stages; `{}` takes the defaults.
# To bring your own images: threatscope add xray PATH
# The models below are the papers'. Where another start is better for your images, `add` puts it beside them.

datasets:
  xray:
    ingest:
      classes: [gun, knife, scissors] # The names, in the order of their ids. Any other class is an error.
    validate:
      set_aside: # Images to leave out. An error in any other image stops the run.
        files: [] # By path or glob, such as train/images/0071.jpg, or "old/*".
        rules: [] # By a rule that they break, such as corrupt-image.
    split: # Shares for the images that come without a split. An image never changes its split.
      val: 0.2
      test: 0.2
    balance: {}
    bootstrap: {}
    denoise: {}

  body:
    ingest:
      classes: [person, gun]
      context: [person] # Classes that are no threat. They raise no alarm and count in no score.
      group: person # A column of the labels. A group's images stay in one split.
    validate: {}
    split:
      val: 0.2
      test: 0.2
    balance:
      enabled: true # Resamples the training images, so that as many have a threat as have none.
    bootstrap:
      alpha: 4 # Images with a threat, and those without, are each resampled to 4 times their number.
    denoise:
      wiener: 5 # The Wiener filter's window, in pixels. A model that trains on filtered images also scans with it.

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
      data: split # The stage whose training images are used: split, balance or bootstrap.
      pixels: original # Or denoised, for the Wiener filter's output.
      network: gema # gema, gema-seg, lim, fer, eod, or a stock one such as yolov8.
      size: n # n, s, m, l or x.
      recipe: quick # quick is for the sample, tuned for your data, and paper has the paper's settings.
      epochs: 9 # Write null to leave a setting to the recipe.
      minutes: null # A time budget. The learning rate's schedule is fitted to it.
      lr: 0.004
    package: # False-alarm budgets. Thresholds are fitted to them on validation data, with no retraining.
      alarm:
        pfa: 0.05 # The share of clean images that may raise an alarm.
      review:
        pfa: 0.2 # The share that may be sent to a person, alarms included.
      runtime: auto # The first that scores as well as torch: cuda on a GPU, or else int8 (not with quick), then openvino.
    evaluate:
      prevalence: 0.01 # The share of images with a threat in service, for the precision to expect.
    gate: # What `threatscope promote` demands, on test data.
      floors: # The least that a model must score: overall, and on each class and slice.
        map50: 0.5
        pd: 0.5 # The share of threats caught at the alarm threshold.
        named: {} # Floors for one class or slice, such as {gun: {pd: 0.9}}.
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
