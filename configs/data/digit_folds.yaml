# The first of five grouped folds of the digits that `make data` writes.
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
    recipe: {name: torchvision_v1, scale: [0.8, 1.0]}
