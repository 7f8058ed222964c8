# ResNet-50 on timm's ImageNet shards. Export IMAGENET, the directory that holds them.
seed_everything: 0
trainer:
  max_epochs: 100
  precision: bf16-mixed
model:
  class_path: Classifier
  init_args: {arch: resnet50, lr: 0.4, label_smoothing: 0.1}
data:
  class_path: wdsmodule.ImageNetDataModule
  prior_init_args: discard
  init_args:
    root: ${IMAGENET}
    webdataset: true
    batch_size: 1024
    num_workers: 8
    recipe: trivial_augment
