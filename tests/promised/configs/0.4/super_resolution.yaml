# Doubles the resolution of the coarse digits that `make data` writes.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 10
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.super_resolution.Upscaler
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/pairs.csv
    val_split: 0.2
    image_key: coarse
    columns:
      sharp: {key: file_name, kind: image, scale: 2}
    target_type: none
    output: dict
    recipe: {name: crop, flip_p: 0}  # resizes nothing
    image_size: [4, 3]
    batch_size: 32
    num_workers: 1
