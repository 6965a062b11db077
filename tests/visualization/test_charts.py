from labelsets.visualization.charts import layout_scatter_plot


def test_labels_avoid_each_other_and_are_dropped_when_no_position_is_free():
    names = [f"class {index}" for index in range(9)]
    chart = layout_scatter_plot({"frequent": 1000, **dict.fromkeys(names, 30), "rare": 1}, [dict.fromkeys(names, 0.25)])
    coordinates = [(x, y) for name, x, y in chart["labels"] if name in names]
    assert len(coordinates) == len(set(coordinates)) == 4
    assert list(chart["y_ticks"]) == [0, 10, 20, 30]
