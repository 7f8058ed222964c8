# ImageNet as shards or folders. Export IMAGENET, the directory that holds it.
data:
  class_path: wdsmodule.ImageNetDataModule
  prior_init_args: discard
  init_args:
    root: ${IMAGENET}
    batch_size: 256
    num_workers: 8
