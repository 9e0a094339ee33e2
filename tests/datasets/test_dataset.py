from dataclasses import replace

from threatscope.datasets.dataset import Dataset

from builders import in_memory


def test_a_column_that_a_stored_dataset_lacks_is_null_and_leaves_the_digest_alone(tmp_path):
    dataset = in_memory([{"name": "a"}, {"name": "b"}], [("a", "gun", 0, 0, 9, 9)])
    replace(dataset, images=dataset.images.drop("unit"), boxes=dataset.boxes.drop("line")).save(tmp_path)
    loaded = Dataset.load(tmp_path)
    assert loaded.images.equals(dataset.images)
    assert loaded.boxes.equals(dataset.boxes)
    assert loaded.digest() == dataset.digest()
