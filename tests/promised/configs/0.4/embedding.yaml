# Learns an embedding of the digits that `make data` writes, from batches of 8 labels with 4 samples each.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 8
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.embedding.Embedder
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/train
    val_dir: data/digits/val
    sampler: {name: group, per_group: 4}
    recipe: {name: adm, flip_p: 0}
    image_size: 8
    batch_size: 32
    val_batch_size: 360
    num_workers: 1
