# ResNet-50 on ImageNet's class folders or Kaggle's download. Export IMAGENET, the directory that holds them.
seed_everything: 0
trainer:
  max_epochs: 90
  precision: bf16-mixed
model:
  class_path: Classifier
  init_args: {arch: resnet50, lr: 0.1}
data:
  class_path: wdsmodule.ImageNetDataModule
  prior_init_args: discard
  init_args:
    root: ${IMAGENET}
    webdataset: false
    batch_size: 256
    num_workers: 8
