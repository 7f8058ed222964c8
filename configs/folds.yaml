# Grouped 5-fold training on the digits that `make data` writes. `make folds` fits and predicts each --data.fold.
seed_everything: 0
trainer:
  accelerator: cpu
  max_epochs: 6
  log_every_n_steps: 10
  logger: false
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {filename: model, enable_version_counter: false}
    - class_path: wdsmodule.SampleWriter  # which `fit` ignores
      init_args: {out: predictions.csv, overwrite: true}
model:
  class_path: Classifier
  init_args: {arch: small, lr: 0.1}
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/grouped.csv
    val_split: 0.2
    split_by: run
    fold: 0
    batch_size: 64
    num_workers: 1
    image_size: 16
    val_resize_size: 16
    recipe: {name: torchvision_v1, scale: [0.8, 1.0], flip_p: 0.0}
