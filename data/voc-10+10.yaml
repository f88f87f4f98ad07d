# PASCAL VOC 2007 as two datasets of ten classes. Make the files with: python data/prepare_voc.py VOCdevkit/VOC2007
tasks:
  first10:
    train: ../datasets/voc/first10_train.json
    val: ../datasets/voc/first10_val.json
  last10:
    train: ../datasets/voc/last10_train.json
    val: ../datasets/voc/last10_val.json
