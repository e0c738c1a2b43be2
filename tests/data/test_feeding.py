"""The cache on disk, the one in RAM, and the way from there to a step."""

import os
import resource
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from experiments.common.one_worker import task_from_flags
from experiments.common.reporting import resident_megabytes
from hsgd.data import cache
from hsgd.data.feeding import WindowReader, prefetched
from hsgd.data.source import Request, Source
from hsgd.launch import LocalWorkers, WorkerFailed
from tests.commands import wait_until

VALUES = np.random.default_rng(0).normal(size=(4, 2, 100, 70)).astype(np.float32)
CPU = torch.device("cpu")


def load(folder):
    return cache.load_files(Request((folder / "cube.npy",), layout="cthw"), folder / "cache")


def load_counting_builds(_, folder):
    with mock.patch.object(cache, "_build", wraps=cache._build) as build:
        return np.array(load(folder).values), build.call_count


def test_the_cache_is_built_once_and_again_when_it_must_be(ranks, tmp_path):
    np.save(tmp_path / "cube.npy", VALUES)
    cubes, builds = zip(*ranks(4, load_counting_builds, tmp_path), strict=True)
    assert sum(builds) == 1 and all(np.array_equal(cube, cubes[0]) for cube in cubes)

    stamp = (tmp_path / "cube.npy").stat()
    np.save(tmp_path / "cube.npy", -VALUES)
    os.utime(tmp_path / "cube.npy", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert np.array_equal(load(tmp_path).values, -cubes[0])
    (stored,) = (tmp_path / "cache").glob("*/*/values")
    stored.write_bytes(stored.read_bytes()[:999])
    assert np.array_equal(load(tmp_path).values, -cubes[0])


def die_while_building(folder):
    calls, blocks = iter(range(2)), Source.blocks

    def blocks_then_die(self):
        yield from blocks(self)
        if next(calls):
            os.kill(os.getpid(), signal.SIGKILL)

    Source.blocks = blocks_then_die
    load(folder)


def test_a_killed_build_leaves_no_entry_and_no_lock(tmp_path):
    np.save(tmp_path / "cube.npy", VALUES)
    with LocalWorkers(1, import_once=True) as pool, pytest.raises(WorkerFailed, match="died"):
        pool.run(die_while_building, tmp_path, timeout=60)
    assert load_counting_builds(None, tmp_path)[1] == 1
    assert len(list((tmp_path / "cache").glob("*/*"))) == 1


def train_with_little_memory(folder, megabytes):
    task_from_flags("--data=synthetic", "--task=mae")  # loads the code before the limit applies
    torch.ones(99, 99, requires_grad=True).square().sum().backward()
    limit = int(1e6 * (resident_megabytes("VmData") + megabytes))
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    task = task_from_flags("--data", folder / "large.npy", "--ram=16", "--cache", folder)
    with pytest.raises(MemoryError):
        np.array(task.cube.values)
    for batch, _ in zip(task.training_batches(), range(60), strict=False):
        task.loss(batch).backward()
    return task.reader.bytes_held


@pytest.mark.slow
def test_a_cube_larger_than_memory_trains(tmp_path):
    cube = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.uint8, (30, 1800, 1800))
    cube[:] = np.random.default_rng(0).integers(256, size=1800, dtype=np.uint8)
    with LocalWorkers(1, import_once=True) as pool:
        (held,) = pool.run(train_with_little_memory, tmp_path, 300, timeout=200)
    assert 0 < held <= 16 * 2**20


@given(st.integers(-60, 110), st.integers(-60, 80), st.integers(1, 60), st.integers(1, 60))
def test_windows_match_slices_and_ram_stays_bounded(top, left, height, width):
    reader = WindowReader(VALUES, slice(1, 3), ram_bytes=20_000)
    padded = np.pad(VALUES[1:3, 1], ((0, 0), (60, 99), (60, 99)), constant_values=np.nan)
    expected = padded[:, 60 + top : 60 + top + height, 60 + left : 60 + left + width]
    np.testing.assert_array_equal(reader.read(1, top, left, height, width), expected)
    assert reader.bytes_held <= 20_000


def test_prefetching_keeps_the_order_passes_on_errors_and_ends_its_thread():
    def batches():
        yield from ((torch.tensor(at),) for at in range(20))
        raise OSError("disk")

    seen = []
    with pytest.raises(OSError, match="disk"):
        seen.extend(int(batch[0]) for batch in prefetched(batches(), CPU))
    assert seen == list(range(20))
    abandoned = prefetched(batches(), CPU)
    next(abandoned)
    abandoned.close()
    wait_until(lambda: all(each.name != "hsgd-prefetch" for each in threading.enumerate()), 20)


@pytest.mark.parametrize("name", ["classify", "mae"])
def test_training_and_test_windows_share_no_pixel(name, tmp_path):
    place = np.arange(50 * 50.0).reshape(1, 50, 50)
    np.savez(tmp_path / "places.npz", cube=place, labels=1 + place[0] % 50 // 20)
    task = task_from_flags("--data", tmp_path / "places.npz", "--task", name)

    def places(batches):
        values = torch.cat(
            [batch[0].flatten() for batch, _ in zip(batches, range(99), strict=False)]
        )
        return set(values[~values.isnan()].tolist())

    training, test = places(task.training_batches()), places(task.test_batches())
    assert len(training) > 1500 and len(test) > 500 and not training & test


def test_forecasting_baselines_and_the_split_in_time(tmp_path):
    frames = np.arange(20.0)[:, None, None] + np.zeros((20, 5, 7))
    np.save(tmp_path / "ramp.npy", frames)
    task = task_from_flags(
        "--data", tmp_path / "ramp.npy", "--layout=thw", "--lead=1", "--season=2"
    )
    variance = task.cube.deviations[0] ** 2
    with torch.no_grad():
        scores = task.scores(next(task.test_batches()))
    assert variance * np.divide(*scores["persistence"]) == pytest.approx(1, rel=1e-4)
    # Frames 16 to 19, against the means 7 and 8 of the even and the odd frames before them.
    assert variance * np.divide(*scores["climatology"]) == pytest.approx((81 + 121) / 2, rel=1e-4)
    for (_, _, later, _, climate), _ in zip(task.training_batches(), range(30), strict=False):
        assert np.nanmax(later + climate[:, 1]) * variance**0.5 + task.cube.means[0] < 15.1
