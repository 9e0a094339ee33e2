import numpy as np
import pytest
from PIL import Image

from threatscope.config.datasets import Split
from threatscope.datasets.splitting.ledger import LEDGER
from threatscope.datasets.splitting.split import split, supplied_leaks

from builders import column, encoded, read, rules


def video(seed, frames=10):
    """A camera pans over a scene that also changes, so that no frame is a copy of another."""
    rng = np.random.default_rng(seed)
    scene = rng.uniform(40, 215, (6, 6 + frames // 2))
    for frame in range(frames):
        scene += rng.normal(0, 12, scene.shape)
        image = Image.fromarray(scene.clip(0, 255).astype(np.uint8))
        yield encoded(image.resize((64, 64), Image.Resampling.BICUBIC, (frame / 5, 0, frame / 5 + 6, 6)))


def videos(name_of, count=5, frames=10):
    """The files, and the names of each video's."""
    names = [[name_of(clip, frame) for frame in range(frames)] for clip in range(count)]
    files = {
        name: content for clip in range(count) for name, content in zip(names[clip], video(clip, frames), strict=True)
    }
    return files, names


def sequences(dataset):
    return sorted(map(sorted, dataset.images.drop_nulls("sequence").group_by("sequence").agg("name")["name"].to_list()))


NAMINGS = {
    "a prefix each": lambda clip, frame: f"clip{clip}_frame{frame}.png",
    "a folder each": lambda clip, frame: f"clip-{clip}/{frame:04}.png",
    "numbered in one go": lambda clip, frame: f"{10 * clip + frame:05}.png",
    "every 250th frame": lambda clip, frame: f"{'abcde'[clip]}_{250 * frame}.png",
    "a camera's number last": lambda clip, frame: f"{'abcde'[clip]}_{frame}_cam1.png",
    "roboflow": lambda clip, frame: f"train/v{clip}_mp4-{frame}_png.rf.{97 * frame % 16:x}{clip}.png",
}


@pytest.mark.parametrize("name_of", NAMINGS.values(), ids=NAMINGS)
def test_the_frames_of_a_video_stay_in_one_split(tmp_path, name_of):
    files, names = videos(name_of)
    dataset = read(tmp_path, files, unlabelled="clean")
    assert dataset.images["copies"].n_unique() == len(files)
    assert sequences(dataset) == sorted(map(sorted, names))
    splits = column(split(dataset, Split(), LEDGER.to_frame())[0], "split")
    assert all(len({splits[name] for name in clip}) == 1 for clip in names)
    assert set(splits.values()) == {"train", "val", "test"}


def test_a_video_may_go_on_in_a_later_delivery(tmp_path):
    files, names = videos(lambda clip, frame: f"{'added-002/' if frame > 6 else ''}{'abcde'[clip]}{frame}.png")
    assert sequences(read(tmp_path, files)) == sorted(map(sorted, names))


def test_frames_named_for_a_video_need_be_no_more_alike_than_the_rest(tmp_path):
    rng = np.random.default_rng(0)
    scenes = rng.uniform(60, 195, (6, 6)) + rng.normal(0, 15, (12, 6, 6))
    frames = [encoded(Image.fromarray(scene.clip(0, 255).astype(np.uint8)).resize((64, 64))) for scene in scenes]
    files = {f"lobby_mp4-{number}.png": frame for number, frame in enumerate(frames)}
    assert sequences(read(tmp_path, files)) == [sorted(files)]


def test_a_name_or_a_likeness_alone_ties_nothing(tmp_path):
    files = {f"clip_mp4-{number}.png": number for number in range(30)}
    files |= videos(lambda clip, frame: f"{'abcde'[clip]}{'qrstuvwxyz'[frame]}.png", 2)[0]
    assert sequences(read(tmp_path, files)) == []


def test_a_flash_does_not_cut_a_video_in_two(tmp_path):
    files, names = videos(NAMINGS["a prefix each"])
    tied = column(read(tmp_path, files | {names[0][5]: 99}), "sequence")
    assert tied[names[0][0]] == tied[names[0][9]] is not None


def test_supplied_splits_that_share_a_video_leak(tmp_path):
    files, names = videos(lambda clip, frame: f"{'test' if (clip, frame) == (0, 4) else 'train'}/v{clip}-{frame}.png")
    leaks = supplied_leaks(read(tmp_path, files, unlabelled="clean"))
    assert {finding.image for finding in leaks} == set(names[0]) - {"test/v0-4.png"}
    assert "same video as test/v0-4.png" in leaks[0].message


def test_one_long_video_asks_for_groups_which_then_decide(tmp_path):
    files, _ = videos(lambda _, frame: f"take_{frame:02}.png", 1, 30)
    dataset = read(tmp_path, files, unlabelled="clean")
    assert rules(dataset) == ["one-scene"]
    grouped = read(tmp_path, unlabelled="clean", pattern=r"_(?P<part>\d)", group="part")
    assert rules(grouped) == []
    assert split(grouped, Split(), LEDGER.to_frame())[0].images["split"].n_unique() == 3
