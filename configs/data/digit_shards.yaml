# The shards of digits that `make data` packs.
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/shards/train
    val_dir: data/shards/val
    batch_size: 64
    num_workers: 1
    image_size: 16
    recipe: {name: torchvision_v1, scale: [0.8, 1.0]}
