import numpy as np
from PIL import Image

from labelsets.visualization.drawing import draw_detections, get_class_color


def test_the_box_and_the_mask_are_drawn_at_their_coordinates():
    masks, boxes, name = np.zeros((1, 400, 800), bool), np.array([[100.0, 100, 500, 300]]), "<b>\n"
    masks[0, 150:200, 300:350] = True
    image = draw_detections(Image.new("RGB", (800, 400)), boxes, [name], np.array([0.5]), masks)
    assert image.getpixel((100, 250)) == get_class_color(name)
    assert max(image.getpixel((325, 175))) > 100
    assert image.getpixel((175, 275)) == (0, 0, 0)
