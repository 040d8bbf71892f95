import threading

import pytest

from seg_uncertainty.core.prefetch import prefetched


def test_values_come_in_order_and_a_failure_stays_with_its_key():
    found = dict(prefetched(lambda key: 6 // key, [3, 0, 2], 2, threads=2))
    assert list(found) == [3, 0, 2]
    assert (found[3].result(), found[2].result()) == (2, 3)
    with pytest.raises(ZeroDivisionError):
        found[0].result()


def test_what_was_prepared_and_never_handed_out_is_discarded():
    begun, discarded = threading.Semaphore(0), []

    def prepare(key):
        begun.release()
        return key

    values = prefetched(prepare, range(100), 2, threads=1, discard=discarded.append)
    assert next(values)[1].result() == 0
    assert all(begun.acquire(timeout=30) for _ in range(3))
    values.close()
    assert discarded == [1, 2]
