from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.config.datasets import Split
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.sampling import balance, bootstrap
from threatscope.datasets.splitting.ledger import LEDGER, read_ledger, write_ledger
from threatscope.datasets.splitting.split import split
from threatscope.datasets.validation.checks import share_with_threats

from builders import column, in_memory, rules


def done(images, ledger=None, boxes=(), classes=("gun",), **settings):
    return split(in_memory(images, boxes, classes), Split(**settings), LEDGER.to_frame() if ledger is None else ledger)


def plain(count, start=0, **more):
    return [{"name": f"{number:05}", **more} for number in range(start, start + count)]


def sizes(dataset):
    return [len(dataset.in_split(name).images) for name in ("train", "val", "test")]


def tie(most):
    return st.none() | st.integers(0, most).map(str)


tangles = st.lists(
    st.fixed_dictionaries(
        {
            "group": tie(8),
            "unit": tie(30),
            "sequence": tie(30),
            "copies": st.integers(0, 40).map(str),
            "supplied_split": st.sampled_from([None, None, "train", "val", "test"]),
        }
    ),
    min_size=2,
    max_size=40,
).map(lambda rows: [row | {"name": f"{number:05}"} for number, row in enumerate(rows)])


@given(tangles, st.integers(0, 40))
def test_nothing_leaks_moves_or_vanishes_as_data_grows(images, cut):
    early, ledger = done(images[: max(1, cut)])
    late, ledger = done(images, ledger)
    rng = np.random.default_rng(0)
    late_with_threats = in_memory(images, [(image["name"], "gun", 0, 0, 9, 9) for image in images[::3]])
    sampled = balance(type(late)(late.info, late.images, late_with_threats.boxes, late.findings), rng)
    for dataset in (early, late, sampled, bootstrap(sampled, 4, rng)):
        used = dataset.images.filter(pl.col("uses") > 0)
        for key in ("copies", "sequence", "group", "unit"):
            assert (
                used.drop_nulls(key)
                .group_by(key)
                .agg(pl.col("split").n_unique())
                .filter(pl.col("split") > 1)
                .is_empty()
            )
        assert (dataset.images["split"].is_null() == dataset.images["set_aside"].is_not_null()).all()
    assert set(late.images.drop_nulls("set_aside")["name"]) <= set(late.findings["image"])
    assert column(early.in_use(), "split").items() <= column(late, "split").items()
    again, same_ledger = done(images, ledger)
    assert again.images.equals(late.images)
    assert again.findings.equals(late.findings)
    assert same_ledger.sort("name").equals(ledger.sort("name"))


@given(st.lists(st.integers(1, 60), min_size=3, max_size=8), st.integers(0, 99))
def test_few_groups_leave_no_split_empty(group_sizes, seed):
    images = [
        {"name": f"{group}-{number}", "group": str(group)}
        for group, size in enumerate(group_sizes)
        for number in range(size)
    ]
    assert min(sizes(done(images, seed=seed, val=0.1, test=0.1)[0])) > 0


def test_shares_hold_inside_each_slice_and_for_a_rare_class():
    images = plain(800) + plain(200, 800, **{"slice:difficulty": "hard"})
    dataset, _ = done(
        images,
        boxes=[(image["name"], "rare" if n < 20 else "gun", 0, 0, 9, 9) for n, image in enumerate(images[:500])],
        classes=("gun", "rare"),
    )
    assert sizes(dataset) == [700, 150, 150]
    assert sizes(dataset.where(pl.col("slice:difficulty") == "hard")) == pytest.approx([140, 30, 30], abs=1)
    assert sizes(dataset.where(pl.col("name") < "00020")) == pytest.approx([14, 3, 3], abs=1)


def test_the_draw_is_the_same_on_any_machine_and_in_any_order():
    images = plain(20)
    first = column(done(images)[0], "split")
    assert first == column(done(images[::-1])[0], "split")
    assert [name for name, place in first.items() if place == "test"] == ["00003", "00008", "00018"]
    assert first != column(done(images, seed=1)[0], "split")


def test_images_that_arrive_one_at_a_time_fill_all_splits():
    ledger = None
    for count in range(3, 41):
        dataset, ledger = done(plain(count), ledger)
    assert sizes(dataset) == pytest.approx([28, 6, 6], abs=1)


def test_a_missing_validation_split_is_carved_from_training():
    dataset, _ = done(plain(80, supplied_split="train") + plain(20, 80, supplied_split="test"))
    assert sizes(dataset) == [65, 15, 20]
    assert set(dataset.in_split("test").images["supplied_split"]) == {"test"}


def test_a_supplied_leak_is_mended_on_the_training_side():
    images = [{"name": name, "supplied_split": name, "copies": "one"} for name in ("train", "val", "test")]
    dataset, _ = done(images)
    assert column(dataset, "set_aside") == {"train": "leak", "val": "leak", "test": None}
    assert "is a copy of test" in dataset.list_findings()[0].message


def test_the_ledger_outlasts_renaming_resaving_deleting_and_new_shares():
    images = [{"name": f"{group}", "group": f"g{group}"} for group in range(10)]
    first, ledger = done(images)
    was = first.images["split"].to_list()
    renamed = [{"name": f"new-{image['name']}", "content": image["name"]} for image in images]
    resaved = [{"name": image["name"], "content": f"again {image['name']}"} for image in images]
    successors = [
        {"name": f"later-{image['name']}", "group": image["group"], "supplied_split": "test"} for image in images
    ]
    for later in (renamed, resaved, successors):
        assert done(later, ledger, seed=5, test=0.5)[0].images["split"].to_list() == was


def test_a_new_image_that_would_join_two_splits_is_set_aside():
    old = [{"name": name, "supplied_split": name, "group": name, "copies": name} for name in ("train", "val", "test")]
    dataset, _ = done([*old, {"name": "bridge", "group": "train", "copies": "test"}], done(old)[1])
    assert (sizes(dataset), rules(dataset)) == ([1, 1, 1], ["joins-splits"])


def test_the_ledger_keeps_names_as_text_and_refuses_damage(tmp_path):
    _, ledger = done([{"name": name, "group": "007"} for name in ("'quoted", "=cmd()", "a,b\nc")])
    write_ledger(tmp_path / "ledger.csv", ledger)
    assert read_ledger(tmp_path / "ledger.csv").equals(ledger)
    assert "\n=" not in (tmp_path / "ledger.csv").read_text()
    (tmp_path / "ledger.csv").write_text((tmp_path / "ledger.csv").read_text() + "<<<<<<< HEAD\n")
    with pytest.raises(ThreatscopeError, match="damaged"):
        read_ledger(tmp_path / "ledger.csv")


@pytest.mark.parametrize("options", [{"line_terminator": "\r"}, {"line_terminator": "\r\n\r\n"}, {"null_value": '""'}])
def test_a_ledger_that_an_editor_saved_again_is_the_same(tmp_path, options):
    _, ledger = done(plain(5))
    ledger.write_csv(tmp_path / "ledger.csv", **options)
    assert read_ledger(tmp_path / "ledger.csv").equals(ledger)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 5))
def test_balance_evens_the_sides_and_the_bootstrap_keeps_their_ratio(threats, clean, alpha):
    images = [*plain(threats + clean, split="train", uses=1), {"name": "held", "split": "test", "uses": 1}]
    dataset = in_memory(
        images,
        [(image["name"], "gun", 0, 0, 9, 9) for image in images[:threats]]
        + [(image["name"], "person", 0, 0, 9, 9) for image in images],
        ("gun", "person"),
        ("person",),
    )
    rng = np.random.default_rng(0)
    uses = balance(dataset, rng).images["uses"].to_list()
    assert sum(uses[:threats]) == sum(uses[threats:-1]) == (threats + clean) // 2
    assert 0 not in min(uses[:threats], uses[threats:-1], key=len)
    resampled = bootstrap(dataset, alpha, rng)
    assert share_with_threats(resampled) == threats / (threats + clean)
    assert Counter({"train": alpha * (threats + clean), "test": 1}) == dict(
        resampled.images.group_by("split").agg(pl.col("uses").sum()).rows()
    )


def test_balancing_is_skipped_when_a_side_is_empty():
    dataset = balance(in_memory(plain(3, split="train", uses=1)), np.random.default_rng(0))
    assert (dataset.images["uses"].to_list(), rules(dataset)) == ([1, 1, 1], ["not-balanced"])
