# The Trainer and a small classifier. Add one file of data/, and after it any of options/.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 6
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: Classifier
  init_args: {arch: small, lr: 0.1}
