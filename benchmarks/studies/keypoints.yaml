weights: nano.pt
data: {people: people, aquarium: aquarium, potholes: potholes}
masks: true
keypoints: true
img_size: 320
epochs: 12
val_every: 12
seeds: [0, 1]
arms:
  alone: {each_task_alone: true}
  shared:
