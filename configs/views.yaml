# Learns from two views of each digit that `make data` writes, and validates with the labels.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 8
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.views.ViewMatcher
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/train
    val_dir: data/digits/val
    target_type: {train: none, val: c2i}
    batch_size: 64
    val_batch_size: 360
    num_workers: 1
    train_transform:
      - &view
        class_path: torchvision.transforms.v2.Compose
        init_args:
          transforms:
            - {class_path: torchvision.transforms.v2.RandomResizedCrop, init_args: {size: 16, scale: [0.6, 1]}}
            - {class_path: torchvision.transforms.v2.ColorJitter, init_args: {brightness: 0.4}}
      - *view
    val_transform: {class_path: torchvision.transforms.v2.Resize, init_args: {size: 16}}
