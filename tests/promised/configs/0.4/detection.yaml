# Finds the digits that `make data` scatters over images in COCO's layout.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 8
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.detection.Detector
data:
  class_path: wdsmodule.ImageDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/coco/annotations/instances_train.json
    val_dir: data/digits/coco/annotations/instances_val.json
    image_root: {train: data/digits/coco/train, val: data/digits/coco/val}
    columns:
      boxes: {key: objects.bbox, kind: boxes, format: xywh, labels: objects.category_id}
    target_type: none
    output: dict
    recipe: {scale: [0.6, 1], flip_p: 0}  # with boxes, the default recipe only crops and flips
    image_size: 64
    val_resize_size: 64
    batch_size: 16
    num_workers: 1
