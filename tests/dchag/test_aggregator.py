"""The aggregator's function, in every form and on any number of ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from experiments.benchmarks.dchag.cost import kept_for_backward
from experiments.benchmarks.dchag.quality import as_stock_weights
from hsgd.dchag import BaselineAggregator, ChannelAggregator, full_state_dict, load_full_state_dict
from tests.helpers import communication, flat

CHANNELS, PATCH, DIM, HEADS = 37, 2, 12, 3
ARCHITECTURES = [
    {"partitions": 4},
    {"partitions": 5, "fan_in": 2},
    {"partitions": 4, "kind": "linear"},
    {"partitions": 4, "kind": "linear", "fan_in": 3},
    {"partitions": 4, "exact": True},
]
TIGHT = {"atol": 1e-10, "rtol": 1e-10}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("hsgd.dchag.forms._FEW_ELEMENTS", 0)


def build(**options):
    torch.manual_seed(0)
    aggregator = ChannelAggregator(CHANNELS, PATCH, DIM, HEADS, **options).double()
    with torch.no_grad():
        for name, parameter in aggregator.named_parameters():
            parameter.mul_(100 if "query" in name else 1)  # attention that is far from uniform
    return aggregator


def images(batch=2):
    return torch.randn(
        batch, CHANNELS, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1)
    )


def passes(module, pixels):
    pixels = pixels.clone().requires_grad_()
    tokens = module(pixels)
    tokens.sin().sum().backward()
    return tokens.detach(), pixels.grad, flat(each.grad for each in module.parameters())


@pytest.mark.parametrize(
    "batch", [2, 7]
)  # the folded form orders a large batch's patches otherwise
@pytest.mark.parametrize("form", ["plain", "folded", "chunked"])
def test_one_partition_is_a_grouped_convolution_and_multihead_attention(form, batch):
    ours, stock = build(form=form), BaselineAggregator(CHANNELS, PATCH, DIM, HEADS).double()
    pixels = images(batch).requires_grad_()
    outputs = ours(pixels), torch.func.functional_call(stock, as_stock_weights(ours), (pixels,))
    got, expected = (
        [each, *torch.autograd.grad(each.sin().sum(), [pixels, *ours.parameters()])]
        for each in outputs
    )
    torch.testing.assert_close(got, expected, **TIGHT)
    assert ours.final is None


def test_partitions_are_reduced_apart_and_then_attended_over():
    ours = build(partitions=2, kind="linear")
    reduced = []
    for rows, shares, pixels in zip(
        ours.tokenizer, ours.tiers[0].shares, images().split([19, 18], 1), strict=True
    ):
        patches = F.unfold(pixels, PATCH, stride=PATCH).unflatten(1, (-1, PATCH**2))
        count = pixels.shape[1]
        tokens = torch.einsum("bckl,ckd->blcd", patches, rows[:count, :-1]) + rows[:count, -1]
        reduced.append(torch.einsum("blcd,c->bld", tokens, shares[0, :count]))
    query, key, value, output, bias = (each[0, 0] for each in ours.final.parameters())
    keys, values = (torch.einsum("pbld,hed->blhpe", torch.stack(reduced), w) for w in (key, value))
    attended = F.scaled_dot_product_attention(query[:, None].expand(2, 6, -1, -1, -1), keys, values)
    torch.testing.assert_close(ours(images()), F.linear(attended.flatten(2), output, bias), **TIGHT)


@pytest.mark.parametrize("options", ARCHITECTURES, ids=str)
@pytest.mark.parametrize("form", ["folded", "chunked"])
def test_outputs_and_all_gradients_match_the_plain_form(options, form):
    plain = passes(build(**options, form="plain"), images())
    torch.testing.assert_close(passes(build(**options, form=form), images()), plain, **TIGHT)


@pytest.mark.parametrize("batch", [2, 7])
@pytest.mark.parametrize("form", ["auto", "folded"])
def test_exact_mode_is_the_baselines_function_from_the_same_seed(form, batch):
    exact = passes(build(partitions=5, exact=True, form=form), images(batch))
    torch.testing.assert_close(exact[:2], passes(build(form="plain"), images(batch))[:2], **TIGHT)


def on_ranks(group, options):
    aggregator = build(**options, form="folded", process_group=group)
    draw_after_building = torch.rand(1)
    own = images()[:, aggregator.local_channels]
    loss = aggregator(own).sum()
    backward_calls = communication(loss.backward)
    aggregator.zero_grad()
    held = aggregator.tokenizer.to_local().numel() if group.size() > 1 else 0
    forward_calls = communication(lambda: aggregator(own))
    return passes(aggregator, own), draw_after_building, held, forward_calls, backward_calls


@pytest.mark.parametrize("options", ARCHITECTURES, ids=str)
@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.sampled(8)
def test_any_number_of_ranks_computes_the_same(ranks, options, count):
    whole = build(**options, form="plain")
    draw = torch.rand(1)
    tokens, pixel_gradients, gradients = passes(whole, images())
    results, draws, held, forward_calls, backward_calls = zip(
        *ranks(count, on_ranks, options), strict=True
    )
    for own_tokens, _, own_gradients in results:
        assert torch.equal(own_tokens, results[0][0])
        torch.testing.assert_close((own_tokens, own_gradients), (tokens, gradients), **TIGHT)
    gathered = torch.cat([each[1] for each in results], dim=1)
    torch.testing.assert_close(gathered, pixel_gradients, **TIGHT)
    assert (gathered.abs().amax((0, 2, 3)) > 0).all()  # every channel affects the output
    assert set(draws[0].tolist()) == {each.item() for each in draws} == {draw.item()}
    assert sum(held) == whole.tokenizer.numel() > max(held)
    assert forward_calls == (["gloo:all_gather"],) * count
    assert backward_calls == (["gloo:all_reduce"] * options.get("exact", False),) * count


def saved_weights(group):
    torch.manual_seed(5)
    aggregator = ChannelAggregator(
        CHANNELS, PATCH, DIM, HEADS, partitions=4, process_group=group
    ).double()
    return full_state_dict(aggregator), aggregator(images()[:, aggregator.local_channels]).detach()


def with_loaded_weights(group, state):
    aggregator = build(partitions=4, process_group=group)
    load_full_state_dict(aggregator, state)
    return aggregator(images()[:, aggregator.local_channels]).detach()


def test_weights_saved_on_two_ranks_load_on_any_number(ranks):
    state, expected = ranks(2, saved_weights)[0]
    for count in (1, 3, 4):
        torch.testing.assert_close(ranks(count, with_loaded_weights, state)[-1], expected, **TIGHT)
    with pytest.raises(ValueError, match="partitions"):
        load_full_state_dict(build(partitions=2), state)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(
            self.elements, result.numel() if isinstance(result, torch.Tensor) else 0
        )
        return result


@pytest.mark.parametrize(
    "options", [{"form": "folded"}, {"form": "chunked"}, {"kind": "linear"}], ids=str
)
def test_the_tokens_of_all_channels_are_never_built(options):
    aggregator, pixels = ChannelAggregator(200, 4, 256, 8, **options), torch.randn(8, 200, 32, 32)
    token_elements = 8 * 200 * 64 * 256
    with LargestTensor() as largest:
        aggregator(pixels).sum().backward()
    assert largest.elements < token_elements / 10
    assert kept_for_backward(aggregator, pixels) < 0.2 * 4e-6 * token_elements


@pytest.mark.parametrize(
    "options", [*ARCHITECTURES, {"form": "folded"}, {"form": "chunked"}], ids=str
)
def test_bf16_autocast_stays_close_to_float32(options):
    expected = passes(build(**options).float(), images().float())
    aggregator = build(**options).float()
    got = passes(Lowered(aggregator), images().float())
    for ours, exact in zip(got, expected, strict=True):
        assert 0 < (ours - exact).norm() < 0.06 * exact.norm()


class Lowered(torch.nn.Sequential):
    def forward(self, pixels):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(pixels).float()


@pytest.mark.parametrize(
    ("action", "shown"),
    [
        (lambda: ChannelAggregator(3, 2, 10, 4), "must divide"),
        (lambda: ChannelAggregator(3, 2, 8, 4, partitions=4), "4 partitions of 3"),
        (lambda: ChannelAggregator(3, 2, 8, 4, kind="mean"), "mean"),
        (lambda: ChannelAggregator(3, 2, 8, 4, exact=True, fan_in=2), "exact"),
        (
            lambda: ChannelAggregator(3, 2, 8, 4)(torch.ones(1, 4, 2, 2)),
            r"3 channels.*\(1, 4, 2, 2\)",
        ),
        (lambda: ChannelAggregator(3, 2, 8, 4)(torch.ones(1, 3, 2, 5)), "pad or crop"),
    ],
)
def test_mistakes_are_explained(action, shown):
    with pytest.raises(ValueError, match=shown):
        action()


@pytest.mark.parametrize("options", [{}, *ARCHITECTURES], ids=str)
def test_fresh_tokens_keep_their_size_however_many_channels_are_merged(options):
    torch.manual_seed(0)
    aggregator = ChannelAggregator(200, 4, 64, 4, **options)
    assert 0.4 < aggregator(torch.randn(4, 200, 8, 8)).std() < 1.2
