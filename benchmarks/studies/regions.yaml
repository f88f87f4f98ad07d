weights: nano.pt
data: {aquarium: aquarium, potholes: potholes, streets: streets}
masks: true
img_size: 320
epochs: 12
val_every: 12
seeds: [0, 1]
arms:
  alone: {each_task_alone: true}
  shared: {diagnose: true}
