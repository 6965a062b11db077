"""Write COCO JSON with label sets, which is the native format of a `Dataset`."""

from ...data.dataset import Dataset

write_dataset = Dataset.save
