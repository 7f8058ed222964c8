# A class-conditional generator on the digits that `make data` writes. Its samples go to samples/c2i.png.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 100
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.generators.ClassToImage
data:
  class_path: wdsmodule.GenericDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/shards/train
    target_type: c2i
    image_size: 8
    target_dropout: 0.1
    batch_size: 64
    num_workers: 1
    recipe:
      class_path: wdsmodule.ADMRecipe
      init_args: {flip_p: 0.0}
