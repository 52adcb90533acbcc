import base64

from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from datamodules.sampling import Position, RemainingBatches, evaluation_share, random_stream, shuffled_batches
from datamodules.vision import look_alikes
from datamodules.vision.sample import Sample
from datamodules.vision.splits import make_split
from lit_tasks.media.images import thumbnail

quick = settings(derandomize=True, deadline=None)


@quick
@given(st.integers(2, 90), st.integers(2, 9), st.integers(1, 5))
def test_ranks_share_an_epoch_evenly_and_drop_nothing(count, size, ranks):
    hands = [shuffled_batches(count, size, rank, ranks, random_stream(0)) for rank in range(ranks)]
    drawn = [item for hand in hands for batch in hand for item in batch]
    assert set(drawn) == set(range(count)) and len(drawn) < count + ranks
    assert len({len(hand) for hand in hands}) == 1
    assert count <= ranks or all(len(batch) > 1 for hand in hands for batch in hand)


@quick
@given(st.integers(5, 50), st.integers(1, 5))
def test_evaluation_gives_each_sample_to_one_rank(count, ranks):
    assert sorted(draw.item for rank in range(ranks) for draw in evaluation_share(count, rank, ranks)) == list(
        range(count)
    )


@quick
@given(st.integers(0, 9), st.integers(0, 4))
def test_a_position_yields_the_rest_of_its_own_epoch(epoch, batch):
    def batches(*position):
        return list(RemainingBatches(lambda random: shuffled_batches(20, 4, 0, 1, random), Position(*position), 3))

    assert batches(epoch, batch) == batches(epoch, 0)[batch:]
    assert [draw.item for draw in batches(epoch, 0)[0]] != [draw.item for draw in batches(epoch + 1, 0)[0]]


def samples_of(labels, groups=None):
    groups = groups or [None] * len(labels)
    pairs = enumerate(zip(labels, groups, strict=True))
    grey = base64.b64encode(thumbnail(Image.new("RGB", (8, 8), "grey"))).decode()
    samples = [Sample(str(n), str(n), (label,), None, "", group, str(n), str(n), grey) for n, (label, group) in pairs]
    look_alikes.cluster(samples, [], by_class=True)
    return samples


@quick
@given(st.lists(st.integers(2, 40), min_size=2, max_size=5), st.floats(0.05, 0.9), st.integers(0, 9))
def test_a_split_is_stratified_and_ignores_the_order_of_files(counts, fraction, seed):
    labels = [str(place) for place, count in enumerate(counts) for _ in range(count)]
    samples, reverse = samples_of(labels), samples_of(labels)[::-1]
    make_split(samples, fraction, seed, True)
    make_split(reverse, fraction, seed, True)
    assert samples == reverse[::-1]
    for place, count in enumerate(counts):
        held = sum(sample.split == "val" for sample in samples if sample.label == (str(place),))
        assert held == min(max(round(fraction * count), 1), count - 1)


@quick
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("12345")), max_size=40), st.integers(0, 9))
def test_a_split_never_parts_a_group_or_takes_a_whole_class(rows, seed):
    samples = samples_of(*zip(*rows, ("z", "x"), ("z", "y"), strict=True))
    make_split(samples, 0.25, seed, True)
    train, val = ([sample for sample in samples if sample.split == split] for split in ("train", "val"))
    assert val and not {sample.group for sample in train} & {sample.group for sample in val}
    assert {sample.label for sample in train} == {sample.label for sample in samples}
