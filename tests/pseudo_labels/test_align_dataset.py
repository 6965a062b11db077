"""`align_dataset` makes a dataset's labels and boxes comparable with a detector's output."""

from labelsets import Dataset
from labelsets.data.detections import align_dataset
from labelsets.data.taxonomy import SourceClasses, Taxonomy


def test_labels_and_coverage_follow_the_model_and_boxes_are_valid_and_sorted():
    dataset = Dataset.from_columns(
        name="farm",
        classes=["hen", "Dog", "kitten"],
        file_name=["a.png", "b.png"],
        width=64,
        height=48,
        image=[1, 0, 1, 0],
        label=[1, 2, 1, 0],
        box=[[60, 40, 10, 10], [1, 2, 3, 4], [5, 5, 0, 5], [10, 10, 8, 8]],  # the third has no area
        crowd=[False, False, False, True],
        extra=[{"track": index} for index in range(4)],
        annotated=[[True, False, True], [True, False, False]],
    )
    source = SourceClasses("farm", ("dog", "kitten"), {"kitten": "cat"})
    aligned = align_dataset(dataset, Taxonomy(("cat", "cow", "dog"), (source,)))

    assert aligned.classes == ("cat", "cow", "dog", "hen")  # the model lacks hen, so it is last
    assert aligned.images.file_name.tolist() == ["a.png", "b.png"]
    assert aligned.annotated().tolist() == [[True, False, False, True], [False, False, False, True]]
    assert aligned.incomplete().tolist() == [[False] * 4, [False, False, True, False]]

    objects = aligned.objects
    assert objects.image.tolist() == [0, 0, 1]
    assert objects.label.tolist() == [0, 3, 2]
    assert objects.box.tolist() == [[1, 2, 3, 4], [10, 10, 8, 8], [60, 40, 4, 8]]
    assert objects.crowd.tolist() == [False, True, False]
    assert [aligned.field(row, "track") for row in range(3)] == [1, 3, 0]
