# Segments the scenes of digits that `make data` writes, from train/{images,masks} and val/{images,masks}.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 20
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.segmentation.Segmenter
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/scenes/train/images
    val_dir: data/digits/scenes/val/images
    join: {train: data/digits/scenes/train/masks, val: data/digits/scenes/val/masks}
    paired_masks: {mask: masks.png}
    target_type: none
    output: dict
    batch_size: 16
    num_workers: 1
    train_transform:
      class_path: torchvision.transforms.v2.Compose
      init_args:
        transforms:
          - {class_path: torchvision.transforms.v2.RandomCrop, init_args: {size: 28}}
          - {class_path: torchvision.transforms.v2.RandomRotation, init_args: {degrees: [-10, 10]}}
    val_transform: {class_path: torchvision.transforms.v2.ToImage}  # at full size
