import numpy as np
import pytest
from PIL import Image

from threatscope.data.sample import scenes

from builders import column, encoded, picture, read


@pytest.mark.parametrize(
    "draw", [lambda rng: scenes.bag(rng, 1), lambda rng: scenes.body(rng, 1.0, False)], ids=["bags", "one person"]
)
def test_saved_and_resized_copies_are_found_among_look_alikes(tmp_path, draw):
    rng, files = np.random.default_rng(0), {}
    for number in range(150):
        image = Image.fromarray(draw(rng)[0])
        files[f"{number}.png"] = encoded(image)
        if number < 30:
            side = (160, 100, 240)[number % 3]
            files[f"{number}-copy.jpg"] = encoded(image.resize((side, side)), "JPEG", quality=60)
    copies = column(read(tmp_path, files), "copies")
    assert all(copies[f"{number}.png"] == copies[f"{number}-copy.jpg"] for number in range(30))
    assert len(set(copies.values())) == 150


def test_roboflow_copies_are_tied_by_name_and_blank_images_only_by_their_bytes(tmp_path):
    files = {"train/a_jpg.rf.01ab.jpg": 1, "test/a_jpg.rf.77ff.jpg": 2, "train/b_jpg.rf.01ab.jpg": 3}
    files |= {
        f"{name}.png": encoded(Image.new("L", (50, 50), shade))
        for name, shade in (("white", 255), ("white2", 255), ("black", 0))
    }
    copies = column(read(tmp_path, files), "copies")
    assert copies["train/a_jpg.rf.01ab.jpg"] == copies["test/a_jpg.rf.77ff.jpg"]
    assert copies["white.png"] == copies["white2.png"]
    assert len(set(copies.values())) == 4


def test_a_copy_is_found_in_a_set_of_two(tmp_path):
    assert (
        read(tmp_path, {"a.png": 1, "b.jpg": encoded(picture(1).resize((200, 160)), "JPEG")})
        .images["copies"]
        .n_unique()
        == 1
    )
