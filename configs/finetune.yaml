# A pretrained ResNet-18 on the digits that `make data` writes. It needs `pip install timm`, and downloads the weights.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 5
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: Classifier
  init_args: {arch: "timm:resnet18.a1_in1k", pretrained: true, lr: 0.1}
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/train
    val_dir: {held_out: data/digits/val, seen: data/digits/train}
    recipe: timm:resnet18.a1_in1k
    image_size: 64  # the digits are tiny; for photographs, leave this out
    batch_size: 64
    num_workers: 1
