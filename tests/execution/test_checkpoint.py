"""Saving and restoring the chunks of an interrupted job."""

import numpy as np

from petfit.execution.checkpoint import Checkpoint


def make_empty_maps():
    return {"wide": np.zeros((10, 3), np.float32), "flags": np.zeros(10, np.uint8)}


def test_restore_chunks_restores_only_matching_rows(tmp_path):
    rng = np.random.default_rng(0)
    expected = make_empty_maps()
    for values in expected.values():
        values[:] = rng.integers(1, 200, values.shape)
    chunks = np.split(rng.permutation(10), [4, 8])
    checkpoint = Checkpoint(tmp_path / "job")
    checkpoint.load_or_learn_prior(lambda: None)
    for chunk_index in (2, 0):
        checkpoint.save_chunk(expected, chunks, chunk_index)

    actual = make_empty_maps()
    assert checkpoint.restore_chunks(actual, chunks) == {0, 2}
    saved_rows = np.r_[chunks[0], chunks[2]]
    for name, values in actual.items():
        np.testing.assert_array_equal(values[saved_rows], expected[name][saved_rows])
        assert not values[chunks[1]].any()
    reordered_chunks = [chunks[1], chunks[0], chunks[2]]
    assert checkpoint.restore_chunks(make_empty_maps(), reordered_chunks) == {2}
