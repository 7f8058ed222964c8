# A generator that restores digits from a coarse copy of each, which `make data` writes. Its samples go to
# samples/control.png.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 60
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.generators.ImageToImage
data:
  class_path: wdsmodule.GenericDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/pairs.csv
    target_type: none
    paired_images: {control: coarse}
    output: dict
    recipe:
      class_path: wdsmodule.ADMRandomCropRecipe
      init_args: {flip_p: 0.0}
    image_size: 8
    batch_size: 64
    num_workers: 1
