# The digits that `make demo` packs, on two CPU processes.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_epochs: 12
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: Classifier
  init_args: {arch: small, lr: 0.1}
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/shards/train
    val_dir: data/shards/val
    batch_size: 64
    num_workers: 1
    image_size: 16
    val_resize_size: 16
    recipe:
      class_path: wdsmodule.TorchvisionV1Recipe
      init_args: {scale: [0.8, 1.0], flip_p: 0.0}
